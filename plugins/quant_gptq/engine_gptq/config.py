"""The entries of a GPTQ checkpoint's config, and the rules by which modules differ from it."""

import re
from functools import cached_property
from typing import Annotated, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, field_validator

from engine.plugin import Format, Module, QuantizationConfig, traits
from engine.plugin.options import AnyCase
from engine.plugin.quantization import GroupSize

GPTQ = Format(
    name="gptq",
    aliases=("auto_gptq", "gptq_bitblas", "gptq_marlin", "marlin", "moe_wna16"),
    traits=frozenset({traits.GRAPH_SAFE, traits.REPLAY_SAFE, traits.SPLITTABLE}),
    way_out="use a checkpoint in another format",
)
_LEFT_DENSE, _CHANGED = "-:", "+:"


class Precision(BaseModel):
    """What may differ from one module to the next."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    bits: Literal[2, 3, 4, 8] = Field(4, validation_alias=AliasChoices("bits", "w_bit", "wbits"))
    group_size: GroupSize = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))
    desc_act: bool = False
    sym: bool = True


class GptqConfig(Precision, QuantizationConfig):
    weight_format = GPTQ
    tensor_names = ("qweight", "qzeros", "scales", "g_idx")
    filename = "quantize_config.json"

    quant_method: Annotated[Literal["gptq"], AnyCase] = "gptq"
    """A checkpoint that gives a kernel's name here, such as marlin, is in that kernel's layout."""
    checkpoint_format: Annotated[Literal["gptq", "gptq_v2"], AnyCase] = Field(
        "gptq", validation_alias=AliasChoices("checkpoint_format", "format")
    )
    pack_dtype: Literal["int32", "torch.int32"] = "int32"
    lm_head: bool = False
    dynamic: dict[str, Annotated[Precision, BeforeValidator(lambda changes: changes or {})]] = {}

    # Each of these means another layout, or arithmetic besides the product.
    activation: object = None
    adapter: object = None
    awq_gemm_checkpoint: object = None
    is_marlin_format: object = None
    rotation: object = None

    @field_validator("activation", "adapter", "awq_gemm_checkpoint", "is_marlin_format", "rotation")
    @classmethod
    def _refuse(cls, value: object) -> None:
        if value:
            raise ValueError("should not be set")

    @field_validator("dynamic")
    @classmethod
    def _check_patterns(cls, rules: dict[str, Precision]) -> dict[str, Precision]:
        for rule in rules:
            try:
                _compile(rule)
            except re.error as error:
                raise ValueError(f"{rule!r} should be a regular expression of Python's: {error}") from None
        return rules

    def converts(self, module: Module) -> bool:
        is_wanted = module.kind == "linear" or (module.kind == "head" and self.lm_head)
        return is_wanted and not (self._rule_for(module) or "").startswith(_LEFT_DENSE)

    def precision_of(self, module: Module) -> Precision:
        if (rule := self._rule_for(module)) is None:
            return self
        return self.model_copy(update=self.dynamic[rule].model_dump(exclude_unset=True))

    def _rule_for(self, module: Module) -> str | None:
        return next((rule for rule, pattern in self._patterns if pattern.match(module.name)), None)

    @cached_property
    def _patterns(self) -> list[tuple[str, re.Pattern[str]]]:
        # There may be one for each module, which is more than the re module keeps.
        return [(rule, _compile(rule)) for rule in self.dynamic]


def _compile(rule: str) -> re.Pattern[str]:
    return re.compile(rule.removeprefix(_LEFT_DENSE).removeprefix(_CHANGED))
