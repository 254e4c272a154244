"""The entries of an AQLM checkpoint's config."""

from typing import Literal

from pydantic import Field

from engine.plugin import Format, Module, QuantizationConfig, traits

AQLM = Format(
    name="aqlm",
    traits=traits.TUNED,
)


class AqlmConfig(QuantizationConfig):
    weight_format = AQLM
    tensor_names = ("codes", "codebooks", "scales")

    num_codebooks: int = Field(1, ge=1, le=16)
    nbits_per_codebook: int = Field(16, ge=1, le=16)
    in_group_size: Literal[4, 8, 16, 32] = 8
    out_group_size: Literal[1] = 1
    linear_weights_not_to_quantize: tuple[str, ...] = ()
    """Names of parameters, the biases of quantized modules among them; or, in newer files, of modules."""

    def converts(self, module: Module) -> bool:
        names = {module.name, f"{module.name}.weight"}
        return module.kind == "linear" and names.isdisjoint(self.linear_weights_not_to_quantize)
