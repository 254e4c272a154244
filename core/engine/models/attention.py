"""Causal self-attention over the paged cache."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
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
    normalizes_values: bool = False
    """Whether the heads of v are normalized along with those, but without weights."""
    gated: bool = False
    """Whether each head of q is followed by a gate, whose sigmoid multiplies what the head attends to."""
    values_from_keys: bool = False
    """Whether k_proj gives the values too, which are taken before the keys' norm and rotation."""
    kv_source: Attention | None = None
    """The earlier layer whose keys and values this one reads, if it has none of its own."""


class Attention:
    def __init__(self, builder: ModelBuilder, name: str, design: AttentionDesign) -> None:
        head_size, source = design.head_size, design.kv_source
        # A rank must hold the query heads that go with its share of the cache.
        self._heads: Dimension = source._heads if source else _declare_heads(name, design)
        heads, self._design = self._heads, design
        kv_names = [] if source else ["k_proj"] if design.values_from_keys else ["k_proj", "v_proj"]
        self._num_kv_projections = len(kv_names)
        rows = {"q_proj": heads.each(2 * head_size if design.gated else head_size)}
        rows |= dict.fromkeys(kv_names, heads.each_group(head_size))
        self._qkv = projections(builder, name, rows, design.hidden_size, design.qkv_bias, design.fused_name)
        self._output = builder.linear(
            {f"{name}.o_proj": design.hidden_size}, heads.each(head_size), bias=design.output_bias
        )

        make_norm, has_kv = design.make_head_norm, source is None
        self._q_norm = make_norm(f"{name}.q_norm", head_size) if make_norm else None
        self._k_norm = make_norm(f"{name}.k_norm", head_size) if make_norm and has_kv else None
        ones = torch.ones(head_size, dtype=torch.float32, device="cpu")
        self._v_gain = builder.constant(ones) if design.normalizes_values and has_kv else None

        if source:
            self._cache_index: int = source._cache_index
            builder.share_kv_cache(self._cache_index)
        else:
            self._cache_index = builder.kv_cache(
                heads.each_group(), head_size, window=design.window, stale_after=design.rope.long_after
            )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        kernels, cache, design = batch.kernels, batch.caches[self._cache_index], self._design
        q, k, v = self._split(self._qkv(x, batch), cache.keys.shape[1])
        q, gate = (q[:, ::2], q[:, 1::2]) if design.gated else (q, None)
        q = kernels.rope_and_cache(q, k, v, self._head_norms(), design.rope.rotation(), cache, batch.layout)
        attended = kernels.attention(q, cache, batch.layout, design.scale, design.window, design.soft_cap)
        return self._output(attended if gate is None else kernels.sigmoid_gate(attended, gate, None), batch)

    def _split(self, qkv: Tensor, num_kv_heads: int) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Views of this rank's heads of q, k and v."""
        heads = qkv.view(qkv.shape[0], -1, self._design.head_size)
        kv_sizes = [num_kv_heads] * self._num_kv_projections
        q, *kv = heads.split_with_sizes([heads.shape[1] - sum(kv_sizes), *kv_sizes], 1)
        return (q, kv[0], kv[-1]) if kv else (q, None, None)

    def _head_norms(self) -> HeadNorms | None:
        if self._q_norm is None:
            return None
        keys = self._k_norm.weight.value if self._k_norm else None
        values = self._v_gain.value if self._v_gain else None
        return HeadNorms(self._q_norm.weight.value, keys, values, self._q_norm.eps)


def _declare_heads(name: str, design: AttentionDesign) -> Dimension:
    num_heads, num_kv_heads = design.num_heads, design.num_kv_heads
    if num_heads % num_kv_heads:
        raise UnsupportedError(
            f"The config's {num_heads} attention heads cannot share its {num_kv_heads} KV heads evenly."
        )
    return Dimension(name, num_heads, group=num_heads // num_kv_heads)
