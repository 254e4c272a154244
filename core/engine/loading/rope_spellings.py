"""Settles a config's RoPE entries, whose old and new spellings transformers cannot combine without loss."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from engine.errors import CheckpointError

ByLayerType: TypeAlias = dict[str, Any]
# Where parameters go by layer type, those that name no type are for this one.
_MAIN = "full_attention"
_SCALINGS = ("rope_parameters", "rope_scaling")
# Entries of the config itself, each with its place among the parameters. A new scaling leaves them alone.
_TOP_LEVEL = {
    "rope_theta": (_MAIN, "rope_theta"),
    "partial_rotary_factor": (_MAIN, "partial_rotary_factor"),
    "rope_local_base_freq": ("sliding_attention", "rope_theta"),
}
_ORIGINAL_LENGTH = "original_max_position_embeddings"
ROPE_ENTRIES = (*_SCALINGS, *_TOP_LEVEL)


def merge_rope(stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """All the entries, with RoPE's in one spelling. Either spelling of an override replaces both."""
    entries = {name: value for name, value in {**stored, **overrides}.items() if name not in ROPE_ENTRIES}
    overridden = _absorb({}, overrides)
    _check_agreement(stored, overridden)
    by_type = _absorb(_absorb({}, stored), overrides)
    # Phi-3 keeps this one at the top too, and there it wins.
    if _ORIGINAL_LENGTH in entries.keys() - overrides.keys():
        entries[_ORIGINAL_LENGTH] = (overridden.get(_MAIN) or {}).get(
            _ORIGINAL_LENGTH, entries[_ORIGINAL_LENGTH]
        )
    if (main := by_type.get(_MAIN)) and main.get("rope_type") == "su":
        main["rope_type"] = "longrope"

    if any(_goes_by_type(source.get(name)) for source in (stored, overrides) for name in _SCALINGS):
        return entries | {"rope_parameters": by_type}
    # Only in the older spelling does every config class take parameters that name no layer type.
    for name, (layer_type, parameter) in _TOP_LEVEL.items():
        if parameter in by_type.get(layer_type, ()):
            entries[name] = by_type[layer_type].pop(parameter)
    return entries | ({"rope_scaling": main} if main else {})


def _absorb(by_type: ByLayerType, entries: Mapping[str, Any]) -> ByLayerType:
    scalings = [entries[name] for name in _SCALINGS if name in entries]
    # Alone, a null switches scaling off. Beside the other spelling, it is a leftover.
    for scaling in [each for each in scalings if each] or [{"rope_type": "default"} for _ in scalings]:
        if not isinstance(scaling, dict):
            raise CheckpointError(f"The config's RoPE scaling should be an object or null, not {scaling!r}.")
        for layer_type, parameters in (scaling if _goes_by_type(scaling) else {_MAIN: scaling}).items():
            by_type[layer_type] = parameters and _updated(by_type.get(layer_type) or {}, dict(parameters))
    for name, (layer_type, parameter) in _TOP_LEVEL.items():
        if entries.get(name) is not None:
            by_type[layer_type] = (by_type.get(layer_type) or {}) | {parameter: entries[name]}
    return by_type


def _updated(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """Parameters that name a type replace the scaling. Others amend it."""
    if "type" in new:
        new.setdefault("rope_type", new.pop("type"))
    # This type decides which features turn, and its factor is a linear scaling.
    if old.get("rope_type") == "proportional" and new.get("rope_type") in ("default", "linear"):
        new["rope_type"] = "proportional"
    return {name: value for name, value in old.items() if name in _TOP_LEVEL or "rope_type" not in new} | new


def _check_agreement(stored: Mapping[str, Any], overridden: ByLayerType) -> None:
    inner = _absorb({}, {name: stored[name] for name in _SCALINGS if name in stored})
    for name, (layer_type, parameter) in _TOP_LEVEL.items():
        outside, inside = stored.get(name), (inner.get(layer_type) or {}).get(parameter)
        is_settled = parameter in (overridden.get(layer_type) or ())
        if None not in (outside, inside) and outside != inside and not is_settled:
            raise CheckpointError(
                f"The config has {name}={outside!r}, but {inside!r} among its RoPE parameters. "
                f"Give the right {name} in hf_overrides."
            )


def _goes_by_type(scaling: object) -> bool:
    values = scaling.values() if isinstance(scaling, dict) else ()
    return any(values) and all(isinstance(value, dict | None) for value in values)
