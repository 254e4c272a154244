"""Rotary position embedding, fused with the heads' norms before it and the write to the KV cache after it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.gpu.cache_codes import narrow, open_cache
from engine.kernels.gpu.launch import await_inputs, card_of, ceil_div, ceil_power_of_2
from engine.kernels.layout import PagedCache, TokenLayout
from engine.kernels.operands import HeadNorms, Rotation

# The heads of one program share their sines and cosines.
_FEATURES_PER_PROGRAM = 1024


def rope_and_cache(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    norms: HeadNorms | None,
    rotation: Rotation,
    cache: PagedCache,
    layout: TokenLayout,
) -> Tensor:
    tokens, heads, head_size = q.shape
    _, kv_heads, block_size, _ = cache.keys.shape
    if k is None or v is None:
        k, v, kv_heads = q, q, 0
    out = q.new_empty(q.shape)
    keys, values, mantissa = open_cache(cache, torch.uint8)
    block_heads = max(1, _FEATURES_PER_PROGRAM // ceil_power_of_2(head_size))
    _rope_kernel[(tokens, ceil_div(heads + 2 * kv_heads, block_heads))](
        (q, k, v),
        (q.stride(0), k.stride(0), v.stride(0)),
        out,
        keys,
        values,
        cache.blocks,
        cache.table_starts,
        layout.positions,
        layout.sequences,
        *((norms.queries, norms.keys, norms.values, float(norms.eps)) if norms else (None,) * 4),
        rotation.frequencies,
        float(rotation.amplitude),
        rotation.long_frequencies,
        None if rotation.long_frequencies is None else layout.sequence_lengths,
        rotation.long_after,
        HEAD_STRIDES=(q.stride(1), k.stride(1), v.stride(1)),
        HEADS=heads,
        KV_HEADS=kv_heads,
        HEAD_SIZE=head_size,
        BLOCK_SIZE=block_size,
        BLOCK_STRIDE=keys.stride(0),
        PAIRS=rotation.frequencies.shape[0],
        BLOCK_HEADS=block_heads,
        MANTISSA=mantissa,
        **card_of(q.device).options,
    )
    return out


@triton.jit(do_not_specialize=["blocks", "table_starts", "positions", "sequences", "lengths", "long_after"])
def _rope_kernel(
    qkv: tl.tuple,
    token_strides: tl.tuple,
    out: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    blocks: tl.tensor,
    table_starts: tl.tensor,
    positions: tl.tensor,
    sequences: tl.tensor,
    query_gains: tl.tensor,
    key_gains: tl.tensor,
    value_gains: tl.tensor,
    eps: tl.tensor,
    frequencies: tl.tensor,
    amplitude: tl.tensor,
    long_frequencies: tl.tensor,
    lengths: tl.tensor,
    long_after: tl.tensor,
    HEAD_STRIDES: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    MANTISSA: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + token)
    sequence = tl.load(sequences + token)
    is_real = sequence >= 0
    table = blocks + tl.load(table_starts + sequence, is_real, 0)
    block = tl.load(table + position // BLOCK_SIZE, is_real, 0).to(tl.int64)
    if long_frequencies is not None:
        is_long = is_real & (tl.load(lengths + sequence, is_real, 0) > long_after)
        frequencies = tl.where(is_long, long_frequencies, frequencies)

    # Query, key and value heads differ only in where they come from and go, and in that values do not turn.
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    is_query, is_value = heads < HEADS, heads >= HEADS + KV_HEADS
    kv_head = heads - tl.where(is_value, HEADS + KV_HEADS, HEADS)
    q = qkv[0] + token * token_strides[0] + heads * HEAD_STRIDES[0]
    k = qkv[1] + token * token_strides[1] + kv_head * HEAD_STRIDES[1]
    v = qkv[2] + token * token_strides[2] + kv_head * HEAD_STRIDES[2]
    source = tl.where(is_query, q, tl.where(is_value, v, k))
    slot = block * BLOCK_STRIDE + (kv_head * BLOCK_SIZE + position % BLOCK_SIZE) * HEAD_SIZE
    targets = is_query, out + (token * HEADS + heads) * HEAD_SIZE, tl.where(is_value, values, keys) + slot
    is_written = heads < tl.where(is_real, HEADS + 2 * KV_HEADS, HEADS)

    norm = None
    if query_gains is not None:
        gains, is_normed = tl.broadcast_to(query_gains, heads.shape), is_query
        if key_gains is not None:
            gains, is_normed = tl.where(is_query, gains, key_gains), ~is_value
        if value_gains is not None:
            gains, is_normed = tl.where(is_value, value_gains, gains), is_normed | is_value
        features = tl.arange(0, triton.next_power_of_2(HEAD_SIZE))[None, :]
        head = tl.load(source + features, is_written & (features < HEAD_SIZE), 0.0).to(tl.float32)
        norm = gains, is_normed, tl.rsqrt(tl.sum(head * head, 1, keep_dims=True) / HEAD_SIZE + eps)

    if PAIRS > 0:
        pairs = tl.arange(0, triton.next_power_of_2(PAIRS))[None, :]
        turned = is_written & (pairs < PAIRS)
        first = _load_normed(source, pairs, turned, norm)
        second = _load_normed(source, PAIRS + pairs, turned, norm)
        angles = position.to(tl.float32) * tl.load(frequencies + pairs, pairs < PAIRS, 0.0)
        cos, sin = tl.cos(angles) * amplitude, tl.sin(angles) * amplitude
        _store(targets, pairs, tl.where(is_value, first, first * cos - second * sin), turned, MANTISSA)
        second = tl.where(is_value, second, second * cos + first * sin)
        _store(targets, PAIRS + pairs, second, turned, MANTISSA)
    if 2 * PAIRS < HEAD_SIZE:
        rest = 2 * PAIRS + tl.arange(0, triton.next_power_of_2(HEAD_SIZE - 2 * PAIRS))[None, :]
        copied = is_written & (rest < HEAD_SIZE)
        _store(targets, rest, _load_normed(source, rest, copied, norm), copied, MANTISSA)


@triton.jit
def _load_normed(source: tl.tensor, features: tl.tensor, mask: tl.tensor, norm: tl.tuple) -> tl.tensor:
    loaded = tl.load(source + features, mask).to(tl.float32)
    if norm is not None:
        gains, is_normed, scale = norm
        loaded = tl.where(is_normed, loaded * scale * tl.load(gains + features, mask), loaded)
    return loaded


@triton.jit
def _store(
    targets: tl.tuple, features: tl.tensor, x: tl.tensor, mask: tl.tensor, MANTISSA: tl.constexpr
) -> None:
    is_query, out, cached = targets
    if MANTISSA is None:
        tl.store(tl.where(is_query, out, cached) + features, x, mask)
    else:
        tl.store(out + features, x, mask & is_query)
        tl.store(cached + features, narrow(x, MANTISSA), mask & ~is_query)
