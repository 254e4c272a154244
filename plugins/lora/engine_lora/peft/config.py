"""adapter_config.json. Each entry is used, known to leave the result alone, or refused."""

import math
import re
from collections.abc import Mapping
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from engine.plugin import CheckpointError, UnsupportedError, abridge
from engine.plugin.options import explain
from engine_lora.peft import unsloth

T = TypeVar("T")
CONFIG = "adapter_config.json"
# These tell how it was trained, or what its tensors tell better.
_HARMLESS = {
    *("auto_mapping", "base_model_name_or_path", "inference_mode", "revision", "runtime_config", "task_type"),
    *("exclude_modules", "layers_pattern", "layers_to_transform", "target_modules", "target_modules_to_tie"),
    *("bias", "ensure_weight_tying", "modules_to_tie"),
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config", "velora_config"),
    *("fan_in_fan_out", "lora_dropout", "megatron_config", "megatron_core", "merge_weights"),
    *("init_lora_weights", "peft_type", "qalora_group_size", unsloth.LAYOUT),
}
_TRAINERS_NOTES = "unsloth_"
# The others, such as PiSSA, move part of the base weights into the adapter.
_PLAIN_INITIALIZATIONS = ("true", "false", "none", "eva", "gaussian", "mica", "nora", "orthogonal")
_FIRST_WITH_UPRIGHT_EXPERTS = (0, 19, 1)


class PeftConfig(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    r: PositiveInt = 8
    lora_alpha: float = 8
    rank_pattern: dict[re.Pattern[str], PositiveInt] = {}
    alpha_pattern: dict[re.Pattern[str], float] = {}
    use_rslora: bool = False
    use_dora: bool = False
    lora_bias: bool = False
    modules_to_save: list[str] = []
    target_parameters: list[str] = []
    peft_version: str = ""
    ups_by_expert: frozenset[str] = frozenset()
    """No entry, but the merged parameters whose lora_B has each expert's columns together."""

    @classmethod
    def read(cls, entries: Mapping[str, Any]) -> Self:
        if str(kind := entries.get("peft_type", "LORA")).upper() != "LORA":
            raise UnsupportedError(f"Its peft_type is {kind!r:.60}. Only LORA is supported.")
        if str(start := entries.get("init_lora_weights")).lower() not in _PLAIN_INITIALIZATIONS:
            raise UnsupportedError(
                f"It has init_lora_weights={start!r:.60}, which alters the base weights. Convert it with "
                "save_pretrained's path_initial_model_for_weight_conversion. If this model is the altered "
                "one, set that entry to true."
            )
        known = _HARMLESS | cls.model_fields.keys()
        switched_on = (
            name for name, value in entries.items() if value and not name.startswith(_TRAINERS_NOTES)
        )
        if unknown := [f"{name!r:.60}" for name in switched_on if name not in known]:
            raise UnsupportedError(
                f"Its {CONFIG} sets {abridge(unknown)}, which is not supported. Merge the adapter into the "
                "model, or remove what does not affect its output."
            )
        given = {name: value for name, value in entries.items() if value is not None}
        try:
            return cls.model_validate(given | {"ups_by_expert": unsloth.parameters_by_expert(entries)})
        except ValidationError as error:
            raise CheckpointError(f"Its {CONFIG} is damaged. {explain(error)} Mend or replace it.") from None

    @property
    def transposes_experts(self) -> bool:
        return tuple(map(int, re.findall(r"\d{1,9}", self.peft_version)[:3])) < _FIRST_WITH_UPRIGHT_EXPERTS

    def rank_and_scale(self, name: str) -> tuple[int, float]:
        """For a module or a parameter, as the adapter spells it."""
        if any(f".{name}.weight".endswith(f".{target}") for target in self.target_parameters):
            name += ".weight"
        rank, alpha = (
            _lookup(self.rank_pattern, name, self.r),
            _lookup(self.alpha_pattern, name, self.lora_alpha),
        )
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)


def _lookup(patterns: Mapping[re.Pattern[str], T], name: str, default: T) -> T:
    """The first pattern counts that matches the whole name, or all that follows one of its dots."""
    starts = [0, *(place + 1 for place, character in enumerate(name) if character == ".")] if patterns else []
    matching = (value for each, value in patterns.items() if any(each.fullmatch(name, at) for at in starts))
    return next(matching, default)
