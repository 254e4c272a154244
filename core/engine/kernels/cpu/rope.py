"""Rotary position embedding, fused with the norms of the heads and with the write to the KV cache."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from engine.kernels.cpu.codegen import inlined, routine
from engine.kernels.cpu.launch import Kernel
from engine.kernels.cpu.paging import Pages, describe, is_mapped, locate
from engine.kernels.cpu.pointers import Floats, Ints
from engine.kernels.cpu.rowwise import normalize_row
from engine.kernels.cpu.target import LANES
from engine.kernels.cpu.tensors import FLOAT, INT, address
from engine.kernels.cpu.vector_math import copy, load_part, store_part
from engine.kernels.cpu.workers import Worker, claim, count_workers, reject
from engine.kernels.layout import PagedCache, TokenLayout
from engine.kernels.operands import HeadNorms, Rotation

_VALUES_PER_WORKER = 1 << 12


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
    qkv: Tensor, norms: HeadNorms | None, rotation: Rotation, cache: PagedCache, layout: TokenLayout
) -> Tensor:
    pages = describe(cache)
    kv_heads, _, head_size = pages[-3:]
    rows, width = qkv.shape
    heads, half = width // head_size - 2 * kv_heads, rotation.frequencies.numel()
    if heads < 1 or width % head_size or 2 * half > head_size:
        raise ValueError(
            f"{width} features and {half} frequencies do not fit {kv_heads} KV heads of {head_size}"
        )
    q = qkv.new_empty(rows, heads, head_size)
    _rotate_and_store(
        count_workers(rows * width, _VALUES_PER_WORKER),
        q.data_ptr(),
        address(qkv, FLOAT),
        *_describe_norms(norms, head_size),
        *_describe_rotation(rotation, half),
        address(layout.positions, INT, (rows,)),
        address(layout.sequences, INT, (rows,)),
        address(layout.sequence_lengths, INT),
        layout.sequence_lengths.numel(),
        *pages,
        rows,
        heads,
        stored=cache.keys.dtype,
        scratch=2 * head_size,
    )
    return q


def _describe_norms(norms: HeadNorms | None, head_size: int) -> tuple[float, ...]:
    """The fields of the queries' `_Norm`, then of the keys'."""
    if norms is None:
        return (False, 0, 0.0) * 2
    queries, keys = address(norms.queries, FLOAT, (head_size,)), address(norms.keys, FLOAT, (head_size,))
    return True, queries, norms.eps, True, keys, norms.eps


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
    q: Floats,
    qkv: Floats,
    query_norm: _Norm,
    key_norm: _Norm,
    rotation: _Rotation,
    positions: Ints,
    sequences: Ints,
    sequence_lengths: Ints,
    num_sequences: int,
    pages: Pages,
    rows: int,
    heads: int,
) -> None:
    size, kv_heads, half = pages.head_size, pages.kv_heads, rotation.half
    turns, key = worker.scratch, worker.scratch + size
    for row in claim(worker, rows):
        position, sequence = positions[row], sequences[row]
        is_real = sequence >= 0
        if is_real and not (sequence < num_sequences and is_mapped(pages, sequence, position, position + 1)):
            reject(worker)
            continue
        _find_turns(turns, rotation, position, sequence_lengths[sequence] if is_real else 0)
        source = qkv + row * (heads + 2 * kv_heads) * size
        for head in range(heads):
            _embed(q + (row * heads + head) * size, source + head * size, size, query_norm, turns, half)
        if is_real:
            for head in range(kv_heads):
                offset, _ = locate(pages, sequence, head, position)
                _embed(key, source + (heads + head) * size, size, key_norm, turns, half)
                copy(pages.keys + offset, key, size)
                copy(pages.values + offset, source + (heads + kv_heads + head) * size, size)
