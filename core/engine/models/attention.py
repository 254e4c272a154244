"""Causal self-attention over the paged cache."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from engine.errors import UnsupportedError
from engine.kernels import HeadNorms
from engine.models.layers import RMSNorm, projections
from engine.models.rope import Rope
from engine.plugin import Batch, Dimension, ModelBuilder


@dataclass(frozen=True, kw_only=True)
class AttentionDesign:
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    rope: Rope
    scale: float
    window: int | None = None
    soft_cap: float | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    fused_name: str | None = None
    """Of the one module that holds q, k and v, if the checkpoint has them so."""
    make_head_norm: Callable[[str, int], RMSNorm] | None = None
    """If each head of q and of k is normalized before it turns: makes a norm from its name and size."""


class Attention:
    def __init__(self, builder: ModelBuilder, name: str, design: AttentionDesign) -> None:
        num_heads, num_kv_heads, head_size = design.num_heads, design.num_kv_heads, design.head_size
        if num_heads % num_kv_heads:
            raise UnsupportedError(
                f"The config's {num_heads} attention heads cannot share its {num_kv_heads} KV heads evenly."
            )
        heads = Dimension(name, num_heads, group=num_heads // num_kv_heads)
        q_size, kv_size = heads.each(head_size), heads.each_group(head_size)
        rows = {"q_proj": q_size, "k_proj": kv_size, "v_proj": kv_size}
        self._qkv = projections(builder, name, rows, design.hidden_size, design.qkv_bias, design.fused_name)
        self._output = builder.linear({f"{name}.o_proj": design.hidden_size}, q_size, bias=design.output_bias)
        make_norm = design.make_head_norm
        self._norms = [make_norm(f"{name}.{each}", head_size) for each in ("q_norm", "k_norm") if make_norm]
        self._cache_index = builder.kv_cache(
            heads.each_group(), head_size, window=design.window, stale_after=design.rope.long_after
        )
        self._design = design

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        kernels, cache, design = batch.kernels, batch.caches[self._cache_index], self._design
        qkv = self._qkv(x, batch)
        q = kernels.rope_and_cache(qkv, self._head_norms(), design.rope.rotation(), cache, batch.layout)
        attended = kernels.attention(q, cache, batch.layout, design.scale, design.window, design.soft_cap)
        return self._output(attended, batch)

    def _head_norms(self) -> HeadNorms | None:
        if not self._norms:
            return None
        q_norm, k_norm = self._norms
        return HeadNorms(q_norm.weight.value, k_norm.weight.value, q_norm.eps)
