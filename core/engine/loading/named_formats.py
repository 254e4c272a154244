"""Holds `quantization=` and the config's `quant_method` against each other, and against the weights."""

from collections.abc import Collection

from engine.errors import UnsupportedError
from engine.plugin import Checkpoint, CoreOptions, Format
from engine.plugin.host import PluginHost
from engine.plugin.quantization import stated_quantization

_DETECT = "Leave quantization unset, so that the format is detected."


def find_named_formats(host: PluginHost, checkpoint: Checkpoint, options: CoreOptions) -> set[str]:
    """The formats of which the checkpoint must hold one: several may share an alias."""
    asked, method = options.quantization, stated_quantization(checkpoint).get("quant_method")
    named = _formats_called(host, asked) if asked else set()
    if method:
        stated = _formats_called(host, method)
        if asked and not named & stated:
            raise UnsupportedError(
                f"{checkpoint.name} is in the {method!r} format, not in {asked!r}. {_DETECT}"
            )
        named = named & stated or stated
    if len(named) > 1 and checkpoint.is_dummy:
        raise UnsupportedError(f"For random weights, set quantization to {' or '.join(sorted(named))}.")
    for name in named:
        host.provider("format", name).check_available()
    return named


def check_formats_found(named: set[str], found: Collection[Format], checkpoint: Checkpoint) -> None:
    names = {each.name for each in found}
    if named and not named & names:
        stated, fix = stated_quantization(checkpoint), _DETECT
        if stated.get("quant_method"):
            fix = "If that is right, pass hf_overrides={'quantization_config': None}."
        elif stated:
            fix = "A quantization_config describes stored weights. To quantize on load, give none."
        raise UnsupportedError(
            f"No weight of {checkpoint.name} is in the {' or '.join(sorted(named))} format; they are "
            f"{' and '.join(sorted(names))}. {fix}"
        )


def _formats_called(host: PluginHost, spelling: object) -> set[str]:
    formats = [part for part in host.components if isinstance(part, Format)]
    if not (names := {each.name for each in formats if each.goes_by(spelling)}):
        broken = f" These plugins failed to load: {', '.join(host.broken)}." if host.broken else ""
        raise UnsupportedError(
            f"No installed plugin reads the {spelling!r} format; they read "
            f"{', '.join(each.name for each in formats)}. Install one that does.{broken}"
        )
    return names
