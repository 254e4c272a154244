"""The parts of the public surface. Each gives its lines in a fixed order, without opening a model."""

import argparse
import importlib
import pkgutil
import re
from contextlib import suppress
from importlib.metadata import entry_points
from types import SimpleNamespace
from unittest.mock import patch

import pytest

import engine.plugin
from engine.api.stats import Stats
from engine.cli.parser import parse
from engine.loading.core_plugin import create_host
from engine.plugin import CoreOptions, hooks
from engine.plugin.core_options import IGNORED_OPTIONS
from engine.server.options import ServerOptions
from tests.surface.names import describe_fields, describe_function, describe_module

_WITHOUT_OTHERS = [
    f"no:{point.name}" for point in entry_points(group="engine.plugins") if point.dist.name != "engine"
]


def public_modules():
    """A module of `engine.plugin` is public if it has an `__all__`."""
    inner = sorted(each.name for each in pkgutil.iter_modules(engine.plugin.__path__, "engine.plugin."))
    modules = map(importlib.import_module, ["engine", "engine.plugin", *inner, "engine.testing"])
    return [module for module in modules if hasattr(module, "__all__")]


def list_python():
    known = {CoreOptions: "the core's part of options.txt"}
    for module in public_modules():
        yield from describe_module(module, known)


def list_plugins():
    for name, hook in sorted(vars(hooks).items()):
        if name.startswith("engine_"):
            yield from describe_function(name, hook)
    host = create_host(_WITHOUT_OTHERS)
    assert not host.broken
    for plugin in host.plugins:
        parts = sorted(map(str, (*plugin.info.provides, *plugin.architectures)))
        yield from (f"plugin {plugin.name!r} provides {part}" for part in parts)


def list_options():
    declared = {plugin.name: plugin.info.options for plugin in create_host(_WITHOUT_OTHERS).plugins}
    for owner, options in (declared | {"core": CoreOptions, "server": ServerOptions}).items():
        yield from describe_fields(f"[{owner}] ", options) if options else ()
    yield from (f"[without effect] {name}" for name in sorted(IGNORED_OPTIONS))


def list_commands():
    top = _parser_of()
    (commands,) = (each.choices for each in top._actions if each.nargs == argparse.PARSER)
    yield from _describe_flags("engine", top)
    for name in sorted(commands):
        parser = _parser_of(*name.split(), *(f"--plugins={each}" for each in _WITHOUT_OTHERS))
        yield from _describe_flags(f"engine {name}", parser)


def list_server():
    pytest.importorskip("fastapi")
    from engine.server.app import create_app
    from engine.server.status import Status

    llm = SimpleNamespace(
        get_stats=lambda: Stats(counters={"COUNTER_OF_THE_STORE": 0}),
        get_health=lambda: SimpleNamespace(restarts=0),
    )
    status = Status(service=SimpleNamespace(llm=llm, catalog=SimpleNamespace(base_names=["model"])))
    app = create_app(ServerOptions(lora_dir="."), status)
    for path, methods in sorted(app.openapi()["paths"].items()):
        yield from (f"{method.upper()} {path}" for method in sorted(methods))
    # Those of the process depend on the system.
    families = (each for each in app.state.registry.collect() if not each.name.startswith("process_"))
    for family in sorted(families, key=lambda family: family.name):
        labels = sorted({label for sample in family.samples for label in sample.labels})
        yield f"{family.type} {family.name}{{{', '.join(labels)}}}"


def _parser_of(*words):
    with patch.object(argparse.ArgumentParser, "print_help", autospec=True) as show, suppress(SystemExit):
        parse([*words, "--help"])
    return show.call_args.args[0]


def _describe_flags(command, parser):
    lines = []
    for action in parser._actions:
        if action.nargs == argparse.PARSER:
            continue
        value = "{" + ",".join(map(str, action.choices)) + "}" if action.choices else "VALUE"
        shapes = {0: "", None: value, "?": f"[{value}]", "*": f"[{value} ...]", "+": f"{value} ..."}
        words = [command, "/".join(action.option_strings) or f"({action.dest})", shapes[action.nargs]]
        words += ["(required)"] if action.required and action.option_strings else []
        words += [f"= {action.default!r}"] if action.default not in (None, argparse.SUPPRESS) else []
        # An option's flag leaves the default to its declaration, and only quotes it.
        words += [f"= {default}" for default in re.findall(r"Default: (.*)\.$", action.help or "")]
        lines.append(" ".join(filter(None, words)))
    return sorted(lines)


PARTS = {
    "python": list_python,
    "plugins": list_plugins,
    "options": list_options,
    "commands": list_commands,
    "server": list_server,
}
