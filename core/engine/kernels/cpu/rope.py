"""Rotary position embedding, fused with the write to the KV cache."""

import numpy as np
from torch import Tensor

from engine.kernels.cpu.codegen import routine
from engine.kernels.cpu.launch import Kernel
from engine.kernels.cpu.paging import Pages, describe, is_mapped, locate
from engine.kernels.cpu.pointers import Floats, Ints
from engine.kernels.cpu.target import LANES
from engine.kernels.cpu.tensors import FLOAT, INT, address
from engine.kernels.cpu.vector_math import copy, load_part, store_part
from engine.kernels.cpu.workers import Worker, claim, count_workers, reject
from engine.kernels.layout import PagedCache, TokenLayout
from engine.kernels.operands import HeadNorms, Rotation

_VALUES_PER_WORKER = 1 << 12


def rope_and_cache(
    qkv: Tensor, norms: HeadNorms | None, rotation: Rotation, cache: PagedCache, layout: TokenLayout
) -> Tensor:
    frequencies, amplitude = rotation.frequencies, rotation.amplitude
    pages = describe(cache)
    kv_heads, _, head_size = pages[-3:]
    rows, width = qkv.shape
    heads, half = width // head_size - 2 * kv_heads, frequencies.numel()
    if heads < 1 or width % head_size or 2 * half > head_size:
        raise ValueError(
            f"{width} features and {half} frequencies do not fit {kv_heads} KV heads of {head_size}"
        )
    sources = address(qkv, FLOAT), address(frequencies, FLOAT)
    places = address(layout.positions, INT, (rows,)), address(layout.sequences, INT, (rows,))
    q = qkv.new_empty(rows, heads, head_size)
    _rotate_and_store(
        count_workers(rows * width, _VALUES_PER_WORKER),
        q.data_ptr(),
        *sources,
        *places,
        *pages,
        rows,
        heads,
        half,
        amplitude,
        stored=cache.keys.dtype,
        scratch=2 * head_size,
    )
    return q


@routine
def _rotate(out: Floats, head: Floats, head_size: int, cosines: Floats, sines: Floats, half: int) -> None:
    for at in range(0, half, LANES):
        count = half - at
        cos, sin = load_part(cosines + at, count, 0.0), load_part(sines + at, count, 0.0)
        first, second = load_part(head + at, count, 0.0), load_part(head + half + at, count, 0.0)
        store_part(out + at, count, first * cos - second * sin)
        store_part(out + half + at, count, second * cos + first * sin)
    copy(out + 2 * half, head + 2 * half, head_size - 2 * half)


@Kernel
def _rotate_and_store(
    worker: Worker,
    q: Floats,
    qkv: Floats,
    frequencies: Floats,
    positions: Ints,
    sequences: Ints,
    pages: Pages,
    rows: int,
    heads: int,
    half: int,
    amplitude: float,
) -> None:
    size, kv_heads = pages.head_size, pages.kv_heads
    cosines, sines, key = worker.scratch, worker.scratch + half, worker.scratch + size
    for row in claim(worker, rows):
        position, sequence = positions[row], sequences[row]
        for index in range(half):
            angle = np.float32(position) * frequencies[index]
            cosines[index], sines[index] = np.cos(angle) * amplitude, np.sin(angle) * amplitude
        source = qkv + row * (heads + 2 * kv_heads) * size
        for head in range(heads):
            _rotate(q + (row * heads + head) * size, source + head * size, size, cosines, sines, half)
        if sequence < 0:
            continue
        if not is_mapped(pages, sequence, position, position + 1):
            reject(worker)
            continue
        for head in range(kv_heads):
            offset, _ = locate(pages, sequence, head, position)
            _rotate(key, source + (heads + head) * size, size, cosines, sines, half)
            copy(pages.keys + offset, key, size)
            copy(pages.values + offset, source + (heads + kv_heads + head) * size, size)
