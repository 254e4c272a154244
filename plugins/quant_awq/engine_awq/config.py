"""The entries of an AWQ checkpoint's config, in today's spelling and in that of quant_config.json."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, ValidationInfo, field_validator

from engine.plugin import Format, Module, QuantizationConfig, traits
from engine.plugin.options import AnyCase
from engine.plugin.quantization import GroupSize, Unset

AWQ = Format(
    name="awq",
    aliases=("auto_awq", "awq_marlin", "moe_wna16"),
    traits=traits.TUNED,
)


class AwqConfig(QuantizationConfig):
    weight_format = AWQ
    tensor_names = ("qweight", "qzeros", "scales")
    filename = "quant_config.json"
    spellings: ClassVar = {
        "w_bit": "bits",
        "q_group_size": "group_size",
        "checkpoint_format": "version",
        "format": "version",
    }

    bits: Literal[4] = 4
    group_size: GroupSize = 128
    version: Annotated[Literal["gemm", "gemv"], AnyCase] = "gemm"
    sym: bool = False
    zero_point: bool = True
    modules_to_not_convert: tuple[str, ...] = ()
    dynamic: dict[str, object] = Field(default_factory=dict)
    activation: Unset = None
    adapter: Unset = None
    rotation: Unset = None

    @field_validator("zero_point")
    @classmethod
    def _require_zeros(cls, zero_point: bool, info: ValidationInfo) -> bool:
        # GPTQModel and AutoRound switch it off for symmetric weights, but store their zeros as usual.
        if not (zero_point or info.data.get("sym")):
            raise ValueError("should be true")
        return zero_point

    @field_validator("dynamic")
    @classmethod
    def _allow_only_skipping(cls, rules: dict[str, object]) -> dict[str, object]:
        if not all(rule.startswith("-:") for rule in rules):
            raise ValueError("should only leave modules dense")
        return rules

    def converts(self, module: Module) -> bool:
        # Mixtral's "gate" means its router, and not a gate_proj.
        is_listed = any(
            f".{entry.strip('.')}." in f".{module.name}." for entry in self.modules_to_not_convert
        )
        return module.kind == "linear" and not is_listed
