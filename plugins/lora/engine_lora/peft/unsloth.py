"""How Unsloth orders the columns of merged experts' lora_B: by rank as PEFT does, or formerly by expert."""

import logging
from collections.abc import Mapping
from typing import Any

from engine.plugin import UnsupportedError

logger = logging.getLogger(__name__)
LAYOUT = "lora_B_layout"
_BY_EXPERT, _BY_RANK = "grouped_by_expert", "rank_major"
_PARAMETERS = "gate_up_proj", "down_proj"


def parameters_by_expert(entries: Mapping[str, Any]) -> set[str]:
    """Those for which an adapter's config says so, or shows that it is older than such entries."""
    notes = _find(entries, "auto_mapping")
    layouts = _declared(entries) or _declared(notes)
    if not layouts and entries.get("target_parameters") and _find(notes, "unsloth_fixed"):
        logger.warning(
            "This adapter's experts are read as Unsloth trained them before its version 2026.9.6. If they "
            'are in PEFT\'s order, add "%s": "%s" to its config.',
            *(LAYOUT, _BY_RANK),
        )
        return set(_PARAMETERS)
    for layout in layouts.values():
        if layout not in (_BY_EXPERT, _BY_RANK):
            raise UnsupportedError(
                f"Its {LAYOUT} is {layout!r:.60}, not {_BY_RANK} or {_BY_EXPERT}. Merge it into the model."
            )
    return {name for name, layout in layouts.items() if layout == _BY_EXPERT}


def _declared(entries: object) -> dict[str, object]:
    details = _find(entries, "unsloth_fused_expert_lora", "parameters")
    layouts = {name: _find(details, name, LAYOUT) or _find(entries, LAYOUT) for name in _PARAMETERS}
    return {name: layout for name, layout in layouts.items() if layout}


def _find(entries: object, *path: str) -> object:
    for name in path:
        entries = entries.get(name) if isinstance(entries, Mapping) else None
    return entries
