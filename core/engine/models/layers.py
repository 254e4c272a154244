"""Norms and MLPs. Like all shared layers, they know nothing of formats, placement or ranks."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from engine.kernels import Activation
from engine.plugin import Apply, Batch, Dimension, Extent, ModelBuilder, Size


class RMSNorm:
    def __init__(self, builder: ModelBuilder, name: str, size: int, eps: float, plus: float = 0.0) -> None:
        self.weight = builder.vector(f"{name}.weight", size, plus=plus)
        self.eps = eps

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return batch.kernels.rms_norm(x, self.weight.value, self.eps)

    def of_sum(self, x: Tensor, residual: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """The norm of `x + residual`, and that sum."""
        return batch.kernels.add_rms_norm(x, residual, self.weight.value, self.eps)

    def onto(self, residual: Tensor, x: Tensor, batch: Batch, scale: Tensor | None = None) -> Tensor:
        """`residual` plus the norm of `x`, all times `scale`."""
        return batch.kernels.rms_norm_onto(x, self.weight.value, self.eps, residual, scale)


@dataclass(frozen=True, kw_only=True)
class MLPDesign:
    hidden_size: int
    width: int
    activation: Activation
    bias: bool = False
    fused_name: str | None = None
    """Of the one module that holds gate and up, if the checkpoint has them so."""


class GatedMLP:
    def __init__(self, builder: ModelBuilder, name: str, design: MLPDesign, *, summed: bool = True) -> None:
        width = Dimension(name, design.width).each()
        rows = {"gate_proj": width, "up_proj": width}
        self._gate_up = projections(builder, name, rows, design.hidden_size, design.bias, design.fused_name)
        down = {f"{name}.down_proj": design.hidden_size}
        self._down = builder.linear(down, width, bias=design.bias, summed=summed)
        self._activation = design.activation

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self._down(batch.kernels.gated_activation(self._gate_up(x, batch), self._activation), batch)


def projections(
    builder: ModelBuilder,
    name: str,
    rows: Mapping[str, Extent],
    columns: int,
    bias: bool,
    fused_name: str | None,
) -> Apply:
    """Linear modules under `name` that share an input, stored apart or as one."""
    stored: Mapping[str, Size] = {fused_name: tuple(rows.values())} if fused_name else rows
    return builder.linear({f"{name}.{each}": size for each, size in stored.items()}, columns, bias=bias)


def capped(logits: Tensor, cap: float | None) -> Tensor:
    return logits.float().div_(cap).tanh_().mul_(cap) if cap else logits


def chained(first: Apply, second: Apply) -> Apply:
    return lambda x, batch: second(first(x, batch), batch)
