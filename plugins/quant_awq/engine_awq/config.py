"""The entries of an AWQ checkpoint's config, in today's spelling and in that of quant_config.json."""

from typing import Annotated, Literal

from pydantic import AliasChoices, Field

from engine.plugin import Format, Module, QuantizationConfig, traits
from engine.plugin.options import AnyCase
from engine.plugin.quantization import GroupSize

AWQ = Format(
    name="awq",
    aliases=("auto_awq", "awq_marlin", "moe_wna16"),
    traits=frozenset({traits.GRAPH_SAFE, traits.REPLAY_SAFE, traits.SPLITTABLE}),
    way_out="use a checkpoint in another format",
)


class AwqConfig(QuantizationConfig):
    weight_format = AWQ
    tensor_names = ("qweight", "qzeros", "scales")
    filename = "quant_config.json"

    bits: Literal[4] = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: GroupSize = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))
    version: Annotated[Literal["gemm", "gemv"], AnyCase] = Field(
        "gemm", validation_alias=AliasChoices("version", "checkpoint_format", "format")
    )
    zero_point: Literal[True] = True
    modules_to_not_convert: tuple[str, ...] = ()

    def converts(self, module: Module) -> bool:
        # Mixtral's "gate" means its router, and not a gate_proj.
        is_listed = any(
            f".{entry.strip('.')}." in f".{module.name}." for entry in self.modules_to_not_convert
        )
        return module.kind == "linear" and not is_listed
