"""The layers that families share. They know nothing of formats, placement or devices."""

from torch import Tensor

from engine.errors import UnsupportedError
from engine.kernels import Activation, Rotation
from engine.models.rope import Rope
from engine.plugin import Batch, ModelBuilder

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


class RMSNorm:
    def __init__(self, builder: ModelBuilder, name: str, size: int, eps: float) -> None:
        self._weight = builder.vector(f"{name}.weight", size)
        self._eps = eps

    def of_sum(self, x: Tensor, residual: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """The norm of `x + residual`, and that sum."""
        return batch.kernels.add_rms_norm(x, residual, self._weight.value, self._eps)


class Attention:
    def __init__(
        self,
        builder: ModelBuilder,
        name: str,
        rope: Rope,
        *,
        hidden_size: int,
        num_heads: int,
        num_kv_heads: int,
        head_size: int,
        bias: bool,
    ) -> None:
        if num_heads % num_kv_heads:
            raise UnsupportedError(
                f"The config's {num_heads} attention heads cannot share its {num_kv_heads} KV heads evenly."
            )
        q_size, kv_size = num_heads * head_size, num_kv_heads * head_size
        sizes = {f"{name}.q_proj": q_size, f"{name}.k_proj": kv_size, f"{name}.v_proj": kv_size}
        self._qkv = builder.linear(sizes, hidden_size, bias=bias)
        self._output = builder.linear({f"{name}.o_proj": hidden_size}, q_size, bias=bias)
        self._cache_index = builder.kv_cache(num_kv_heads, head_size)
        self._rope = rope
        self._scale = head_size**-0.5

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        kernels, cache, rope = batch.kernels, batch.caches[self._cache_index], self._rope
        qkv = self._qkv(x, batch)
        q = kernels.rope_and_cache(
            qkv, None, Rotation(rope.frequencies.value, rope.amplitude), cache, batch.layout
        )
        attended = kernels.attention(q, cache, batch.layout, self._scale, window=None, soft_cap=None)
        return self._output(attended, batch)


class GatedMLP:
    def __init__(
        self, builder: ModelBuilder, name: str, *, hidden_size: int, width: int, activation: str, bias: bool
    ) -> None:
        if activation not in _ACTIVATIONS:
            raise UnsupportedError(
                f"hidden_act {activation!r} is not supported; the activations are {', '.join(_ACTIVATIONS)}."
            )
        sizes = {f"{name}.gate_proj": width, f"{name}.up_proj": width}
        self._gate_up = builder.linear(sizes, hidden_size, bias=bias)
        self._down = builder.linear({f"{name}.down_proj": hidden_size}, width, bias=bias)
        self._activation = _ACTIVATIONS[activation]

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self._down(batch.kernels.gated_activation(self._gate_up(x, batch), self._activation), batch)
