"""Paged attention: checks a call and hands its short and long tiles to their kernels."""

import torch
from torch import Tensor

from engine.kernels.cpu.attend_long import attend_long, scratch_size
from engine.kernels.cpu.attend_short import attend_short, scratch_sizes
from engine.kernels.cpu.paging import describe
from engine.kernels.cpu.tensors import FLOAT, INT, address
from engine.kernels.layout import TILE_FIELDS, PagedCache, TokenLayout

_NO_WINDOW = 2**31 - 1
_TASKS_PER_WORKER = 3  # enough for the threads to finish at about the same time


def attention(
    q: Tensor,
    cache: PagedCache,
    layout: TokenLayout,
    scale: float,
    window: int | None,
    soft_cap: float | None,
) -> Tensor:
    pages = describe(cache)
    kv_heads, _, head_size = pages[-3:]
    rows, heads, _ = q.shape
    group, stored, workers = heads // kv_heads, cache.keys.dtype, torch.get_num_threads()
    source = address(q, FLOAT, (rows, group * kv_heads, head_size))
    window = min(window or _NO_WINDOW, _NO_WINDOW)
    if window < 0:
        raise ValueError(f"a window cannot be {window} keys long")
    out = q.new_empty(rows, heads * head_size)
    call = *pages, out.data_ptr(), source, rows, group, window, scale, soft_cap or 0.0

    if count := layout.long_tiles.shape[0]:
        tiles = address(layout.long_tiles, INT, (count, TILE_FIELDS))
        splits = _count_splits(count * kv_heads, workers)
        attend_long(
            workers, *call, tiles, count, splits, stored=stored, scratch=scratch_size(group, head_size)
        )
    if count := layout.short_tiles.shape[0]:
        tiles = address(layout.short_tiles, INT, (count, TILE_FIELDS))
        splits = _count_splits(count * kv_heads, workers)
        scratch, records = scratch_sizes(group, head_size)
        shared = count * kv_heads * splits * records if splits > 1 else 0
        attend_short(
            workers, *call, tiles, count, splits, stored=stored, scratch=scratch, shared_scratch=shared
        )
    return out


def _count_splits(tasks: int, workers: int) -> int:
    return 1 if workers == 1 else -(-_TASKS_PER_WORKER * workers // tasks)
