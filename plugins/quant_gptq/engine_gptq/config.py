"""The entries of a GPTQ checkpoint's config, and the rules by which modules differ from it."""

import re
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from engine.plugin import Format, Module, QuantizationConfig, traits
from engine.plugin.options import AnyCase, explain
from engine.plugin.quantization import GroupSize, Unset, compile_pattern

GPTQ = Format(
    name="gptq",
    aliases=("auto_gptq", "gptq_bitblas", "gptq_marlin", "marlin", "moe_wna16"),
    traits=traits.TUNED,
)
_LEFT_DENSE, _CHANGED = "-:", "+:"


class Precision(BaseModel):
    """What may differ from one module to the next."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    bits: Literal[2, 3, 4, 8] = 4
    group_size: GroupSize = 128
    desc_act: bool = False
    sym: bool = True
    activation: Unset = None
    adapter: Unset = None
    rotation: Unset = None


class GptqConfig(Precision, QuantizationConfig):
    weight_format = GPTQ
    tensor_names = ("qweight", "qzeros", "scales", "g_idx")
    filename = "quantize_config.json"
    spellings: ClassVar = {
        "w_bit": "bits",
        "wbits": "bits",
        "q_group_size": "group_size",
        "format": "checkpoint_format",
    }

    quant_method: Annotated[Literal["gptq"], AnyCase] = "gptq"
    """A checkpoint that gives a kernel's name here, such as marlin, is in that kernel's layout."""
    checkpoint_format: Annotated[Literal["gptq", "gptq_v2"], AnyCase] = "gptq"
    pack_dtype: Literal["int32", "torch.int32"] = "int32"
    lm_head: bool = False
    dynamic: dict[str, Any] = Field(default_factory=dict)
    awq_gemm_checkpoint: Unset = None
    is_marlin_format: Unset = None

    @field_validator("dynamic")
    @classmethod
    def _parse_rules(cls, rules: dict[str, Any]) -> dict[str, dict[str, Any]]:
        parsed = {}
        for rule, changes in rules.items():
            try:
                _compile(rule)
                precision = Precision.model_validate({} if rule.startswith(_LEFT_DENSE) else changes)
            except ValidationError as error:
                raise ValueError(f"in {rule!r}, {explain(error).rstrip('.')}") from None
            parsed[rule] = precision.model_dump(exclude_unset=True)
        return parsed

    def converts(self, module: Module) -> bool:
        is_wanted = module.kind == "linear" or (module.kind == "head" and self.lm_head)
        return is_wanted and not (self._rule_for(module) or "").startswith(_LEFT_DENSE)

    def precision_of(self, module: Module) -> Precision:
        if (rule := self._rule_for(module)) is None:
            return self
        return self.model_copy(update=self.dynamic[rule])

    def _rule_for(self, module: Module) -> str | None:
        # GPTQModel matched the names in memory, and transformers saves some models under older ones.
        names = {module.name, module.name.replace("language_model.model.", "model.language_model.")}
        return next((rule for rule, pattern in self._patterns if any(map(pattern.match, names))), None)

    @cached_property
    def _patterns(self) -> list[tuple[str, re.Pattern[str]]]:
        # There may be one for each module, which is more than the re module keeps.
        return [(rule, _compile(rule)) for rule in self.dynamic]


def _compile(rule: str) -> re.Pattern[str]:
    return compile_pattern(rule.removeprefix(_LEFT_DENSE).removeprefix(_CHANGED))
