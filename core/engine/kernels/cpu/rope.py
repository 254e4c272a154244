"""Rotary position embedding, fused with the norms of the heads and with the write to the KV cache."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from engine.kernels.cpu.codegen import inlined, routine
from engine.kernels.cpu.launch import Kernel
from engine.kernels.cpu.paging import Pages, describe, is_mapped, locate
from engine.kernels.cpu.pointers import Floats, Ints
from engine.kernels.cpu.rowwise import HeadsView, find_head, normalize_row
from engine.kernels.cpu.target import LANES
from engine.kernels.cpu.tensors import FLOAT, INT, address, describe_view
from engine.kernels.cpu.vector_math import copy, load_part, store_part
from engine.kernels.cpu.workers import Worker, claim, count_workers, reject
from engine.kernels.layout import PagedCache, TokenLayout
from engine.kernels.operands import HeadNorms, Rotation

_VALUES_PER_WORKER = 1 << 12
_NO_NORM = False, 0, 0.0


class _Norm(NamedTuple):
    is_applied: int
    weight: Floats
    eps: float


class _Rotation(NamedTuple):
    frequencies: Floats
    long_frequencies: Floats
    long_after: int
    half: int
    amplitude: float


def rope_and_cache(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    norms: HeadNorms | None,
    rotation: Rotation,
    cache: PagedCache,
    layout: TokenLayout,
) -> Tensor:
    pages = describe(cache)
    kv_heads, _, head_size = pages[-3:]
    rows, heads, half = *q.shape[:2], rotation.frequencies.numel()
    if 2 * half > head_size:
        raise ValueError(f"{half} frequencies do not fit heads of {head_size}")
    if k is None or v is None:
        k, v, kv_heads = q[:, :0], q[:, :0], 0
    out = q.new_empty(q.shape)
    _rotate_and_store(
        count_workers(rows * (heads + 2 * kv_heads) * head_size, _VALUES_PER_WORKER),
        out.data_ptr(),
        *describe_view(q, (rows, heads, head_size)),
        *describe_view(k, (rows, kv_heads, head_size)),
        *describe_view(v, (rows, kv_heads, head_size)),
        *_describe_norms(norms, head_size),
        *_describe_rotation(rotation, half),
        address(layout.positions, INT, (rows,)),
        address(layout.sequences, INT, (rows,)),
        address(layout.sequence_lengths, INT),
        layout.sequence_lengths.numel(),
        *pages,
        rows,
        heads,
        kv_heads,
        stored=cache.keys.dtype,
        scratch=2 * head_size,
    )
    return out


def _describe_norms(norms: HeadNorms | None, head_size: int) -> tuple[float, ...]:
    """The fields of the `_Norm`s of queries, keys and values."""
    if norms is None:
        return _NO_NORM * 3
    fields: tuple[float, ...] = ()
    for weight in norms.queries, norms.keys, norms.values:
        fields += _NO_NORM if weight is None else (True, address(weight, FLOAT, (head_size,)), norms.eps)
    return fields


def _describe_rotation(rotation: Rotation, half: int) -> tuple[float, ...]:
    """The fields of `_Rotation`."""
    short = address(rotation.frequencies, FLOAT)
    long = short if rotation.long_frequencies is None else address(rotation.long_frequencies, FLOAT, (half,))
    return short, long, rotation.long_after, half, rotation.amplitude


@inlined
def _find_turns(turns: Floats, rotation: _Rotation, position: int, sequence_length: int) -> None:
    """The cosines of a position's angles, then their sines."""
    frequencies = rotation.long_frequencies if sequence_length > rotation.long_after else rotation.frequencies
    for index in range(rotation.half):
        angle = np.float32(position) * frequencies[index]
        turns[index] = np.cos(angle) * rotation.amplitude
        turns[rotation.half + index] = np.sin(angle) * rotation.amplitude


@routine
def _embed(out: Floats, head: Floats, head_size: int, norm: _Norm, turns: Floats, half: int) -> None:
    if norm.is_applied:
        normalize_row(out, head, norm.weight, head_size, norm.eps)
        head = out
    for at in range(0, half, LANES):
        count = half - at
        cos, sin = load_part(turns + at, count, 0.0), load_part(turns + half + at, count, 0.0)
        first, second = load_part(head + at, count, 0.0), load_part(head + half + at, count, 0.0)
        store_part(out + at, count, first * cos - second * sin)
        store_part(out + half + at, count, second * cos + first * sin)
    copy(out + 2 * half, head + 2 * half, head_size - 2 * half)


@Kernel
def _rotate_and_store(
    worker: Worker,
    out: Floats,
    q: HeadsView,
    k: HeadsView,
    v: HeadsView,
    query_norm: _Norm,
    key_norm: _Norm,
    value_norm: _Norm,
    rotation: _Rotation,
    positions: Ints,
    sequences: Ints,
    sequence_lengths: Ints,
    num_sequences: int,
    pages: Pages,
    rows: int,
    heads: int,
    kv_heads: int,
) -> None:
    size, half = pages.head_size, rotation.half
    turns, embedded = worker.scratch, worker.scratch + size
    for row in claim(worker, rows):
        position, sequence = positions[row], sequences[row]
        is_real = sequence >= 0
        if is_real and not (sequence < num_sequences and is_mapped(pages, sequence, position, position + 1)):
            reject(worker)
            continue
        _find_turns(turns, rotation, position, sequence_lengths[sequence] if is_real else 0)
        for head in range(heads):
            _embed(out + (row * heads + head) * size, find_head(q, row, head), size, query_norm, turns, half)
        if is_real:
            for head in range(kv_heads):
                offset, _ = locate(pages, sequence, head, position)
                _embed(embedded, find_head(k, row, head), size, key_norm, turns, half)
                copy(pages.keys + offset, embedded, size)
                _embed(embedded, find_head(v, row, head), size, value_norm, turns, 0)
                copy(pages.values + offset, embedded, size)
