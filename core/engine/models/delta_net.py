"""Gated DeltaNet: linear attention, whose heads keep a memory of fixed size instead of keys and values."""

from dataclasses import dataclass

from torch import Tensor

from engine.errors import UnsupportedError
from engine.kernels import DeltaRule
from engine.plugin import Batch, Dimension, ModelBuilder


@dataclass(frozen=True, kw_only=True)
class DeltaNetDesign:
    hidden_size: int
    num_key_heads: int
    num_value_heads: int
    key_size: int
    value_size: int
    num_taps: int
    """Of the convolution."""
    eps: float


class GatedDeltaNet:
    def __init__(self, builder: ModelBuilder, name: str, design: DeltaNetDesign) -> None:
        num_heads, num_key_heads = design.num_value_heads, design.num_key_heads
        if num_heads % num_key_heads:
            raise UnsupportedError(
                f"The config's {num_heads} value heads of linear attention cannot share its {num_key_heads} "
                "key heads evenly."
            )
        heads, hidden_size = Dimension(name, num_heads, group=num_heads // num_key_heads), design.hidden_size
        keys, values, each = heads.each_group(design.key_size), heads.each(design.value_size), heads.each()
        qkv = keys, keys, values
        self._qkvz = builder.linear({f"{name}.in_proj_qkv": qkv, f"{name}.in_proj_z": values}, hidden_size)
        # Quantizers leave these two dense, so they could seldom join the others.
        self._ba = builder.linear({f"{name}.in_proj_b": each, f"{name}.in_proj_a": each}, hidden_size)
        self._output = builder.linear({f"{name}.out_proj": hidden_size}, values)
        self._convolution = builder.vector(f"{name}.conv1d.weight", qkv, 1, design.num_taps)
        self._vectors = (
            builder.vector(f"{name}.A_log", each),
            builder.vector(f"{name}.dt_bias", each),
            builder.vector(f"{name}.norm.weight", design.value_size),
        )
        self._state = builder.state((design.num_taps - 1, qkv), (each, design.key_size, design.value_size))
        self._eps = design.eps

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        log_decay_rates, step_biases, norm = (each.value for each in self._vectors)
        rule = DeltaRule(self._convolution.value.squeeze(1), log_decay_rates, step_biases, norm, self._eps)
        qkvz, ba, state = self._qkvz(x, batch), self._ba(x, batch), batch.states[self._state]
        return self._output(batch.kernels.delta_rule(qkvz, ba, rule, state, batch.layout), batch)
