"""Finding plugins, and keeping broken ones from hurting the rest."""

import json

import pytest

from engine import OptionError, PluginError
from engine.cli.main import main
from engine.loading.core_plugin import create_host
from tests.support.plugins import steer
from tests.support.tiny import open_engine


def info(arguments="api_version=1"):
    return f"@hookimpl\ndef engine_plugin_info():\n    return PluginInfo({arguments})\n"


BROKEN = {
    "misspelled": (info() + "@hookimpl\ndef engine_wrap_sight(site): ...", "Did you mean 'engine_wrap_site'"),
    "signature": (info() + "@hookimpl\ndef engine_wrap_site(layer): ...", "engine_wrap_site.*layer"),
    "undecorated": (info() + "def engine_wrap_site(site): ...", "lacks the @hookimpl"),
    "newer": (
        info("api_version=2") + "@hookimpl\ndef engine_future(x): ...",
        "API 2.*has 1. Upgrade the engine",
    ),
    "older": (info("api_version=0"), "Upgrade the plugin"),
    "silent": ("", "needs an engine_plugin_info"),
    "import": ("import no_such_module", "ModuleNotFoundError.*no_such_module"),
    "late": (info() + "@hookimpl\ndef engine_architectures():\n    import no_such_model", "no_such_model"),
    "syntax": ("def broken(:", "SyntaxError"),
    "clash": (
        "class Mine(Options):\n    seed: int = 1\n" + info("api_version=1, options=Mine"),
        "option 'seed'",
    ),
}


def names(host):
    return [plugin.name for plugin in host.plugins]


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_plugin_is_reported_and_left_out_unless_it_was_asked_for(fault, install, caplog):
    source, cause = BROKEN[fault]
    install(f"a_{fault}", source)
    install("sound", info())
    host = create_host()
    assert ("sound" in names(host), list(host.broken)) == (True, [f"a_{fault}"])
    assert f"Plugin 'a_{fault}' is left out" in caplog.text
    with host.hooks() as hooks:
        assert not any(hook.plugin_name == f"a_{fault}" for hook in hooks.engine_wrap_site.get_hookimpls())
    with pytest.raises(PluginError, match=f"'a_{fault}' cannot be used.*{cause}"):
        create_host([f"a_{fault}"])


def test_plugins_can_be_added_and_left_out_for_one_engine_only(install):
    install("sound", info())
    assert steer.__name__ in names(create_host([steer]))
    assert "sound" not in names(create_host(["no:sound"]))
    assert "sound" in names(create_host()) and steer.__name__ not in names(create_host())
    assert names(create_host(["plugin_sound"])).count("sound") == 1
    for request in ("suond", "no:suond"):
        with pytest.raises(OptionError, match="Did you mean 'sound'"):
            create_host([request])


UNAVAILABLE = """
class Mine(Options):
    squeeze: bool = False

@hookimpl
def engine_plugin_info():
    provides = Format(name="zip"), Feature(name="squeeze", wanted=lambda settings: settings[Mine].squeeze)
    return PluginInfo(
        api_version=1, options=Mine, provides=provides,
        needs_modules=("zipper",), pip_requirement="engine[zip]"
    )

@hookimpl
def engine_open_checkpoint(settings):
    if settings.core.model.endswith(".zip"):
        import zipper.reader
"""


def test_an_unavailable_plugin_says_what_to_install_only_when_it_is_needed(install, tiny):
    install("zip", UNAVAILABLE)
    open_engine(tiny.path).close()
    for model, options in (
        (tiny.path, {"squeeze": True}),
        (tiny.path, {"quantization": "zip"}),
        ("a.zip", {}),
    ):
        with pytest.raises(PluginError, match=r"needs zipper: pip install 'engine\[zip\]'"):
            open_engine(model, **options)


def test_a_modules_name_is_not_offered_to_pip(install, tiny):
    install("zip", UNAVAILABLE.replace(', pip_requirement="engine[zip]"', ""))
    with pytest.raises(PluginError, match="cannot import zipper") as caught:
        open_engine(tiny.path, squeeze=True)
    assert "pip install" not in str(caught.value)


def test_the_listing_shows_each_state(install, capsys):
    install("zip", UNAVAILABLE)
    install("bad", "1 / 0")
    assert main(["plugins", "--json", "--plugins", steer.__name__]) == 0
    listed = {entry["name"]: entry for entry in json.loads(capsys.readouterr().out)}
    assert [listed[name]["status"] for name in ("core", "zip", "bad")] == ["ready", "unavailable", "broken"]
    assert listed[steer.__name__]["options"] == ["steer_by"]
    assert main(["plugins"]) == 0
    assert "ZeroDivisionError" in capsys.readouterr().out


def test_an_option_named_like_a_commands_flag_gets_a_prefix(install, capsys):
    install("loud", "class Mine(Options):\n    output: str = ''\n" + info("api_version=1, options=Mine"))
    with pytest.raises(SystemExit, match="0"):
        main(["generate", "--help"])
    assert "--plugin-output" in capsys.readouterr().out
