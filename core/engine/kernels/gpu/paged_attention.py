"""How attention is cut into programs, for a given model and card."""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from engine.kernels.gpu.flash import MAX_SPLITS, attend_kernel, merge_kernel
from engine.kernels.gpu.launch import card_of, ceil_div, ceil_power_of_2
from engine.kernels.layout import LONG_TILE_TOKENS, SHORT_TILE_TOKENS, PagedCache, TokenLayout

_NO_WINDOW = 1 << 30
_LARGE_SHARED_MEMORY = 200 << 10
# Enough splits that one long context among short ones does not hold up the step. Unused ones exit at once.
_PROGRAMS_PER_MULTIPROCESSOR = 16


class Blocking(NamedTuple):
    rows: int  # the most (token, query head) pairs in a program
    keys: int
    warps: int
    stages: int


# By the bytes in a padded head of 16-bit features.
_SHORT = {128: Blocking(64, 64, 4, 3), 256: Blocking(64, 64, 4, 3), 512: Blocking(32, 32, 4, 3)}
_LONG = {128: Blocking(128, 64, 4, 3), 256: Blocking(128, 32, 8, 3), 512: Blocking(64, 32, 8, 2)}
_LONG_LARGE = {128: Blocking(128, 64, 4, 3), 256: Blocking(128, 64, 8, 3), 512: Blocking(128, 32, 8, 3)}
# Also for float32, which gets no tensor cores.
_SMALLEST = Blocking(16, 16, 4, 2)


def attention(
    q: Tensor,
    cache: PagedCache,
    layout: TokenLayout,
    scale: float,
    window: int | None,
    soft_cap: float | None,
) -> Tensor:
    q = q.contiguous()
    out = q.new_empty((q.shape[0], q.shape[1] * q.shape[2]))
    for tiles, tile_tokens in (layout.long_tiles, LONG_TILE_TOKENS), (layout.short_tiles, SHORT_TILE_TOKENS):
        if tiles.shape[0]:
            _attend(q, out, cache, tiles, tile_tokens, scale, min(window or _NO_WINDOW, _NO_WINDOW), soft_cap)
    return out


def _attend(
    q: Tensor,
    out: Tensor,
    cache: PagedCache,
    tiles: Tensor,
    tile_tokens: int,
    scale: float,
    window: int,
    soft_cap: float | None,
) -> None:
    card = card_of(q.device)
    _, heads, head_size = q.shape
    _, kv_heads, block_size, _ = cache.keys.shape
    num_tiles, group = tiles.shape[0], heads // kv_heads
    features = max(16, ceil_power_of_2(head_size))
    blocking = _blocking(tile_tokens, group, features, q.element_size(), card.shared_memory)
    programs_per_tile = kv_heads * ceil_div(tile_tokens * group, blocking.rows)

    splits, least_keys, partials = 1, blocking.keys, None
    if tile_tokens == SHORT_TILE_TOKENS:
        splits, least_keys = _splitting(num_tiles * kv_heads, blocking.keys, card.multiprocessors)
        slots = num_tiles * tile_tokens * heads * splits if splits > 1 else 1
        partials = q.new_empty(slots * (features + 4), dtype=torch.float32)

    attend_kernel[(programs_per_tile, num_tiles, splits)](
        q,
        out,
        partials,
        cache.keys,
        cache.values,
        cache.blocks,
        cache.table_starts,
        tiles,
        scale * math.log2(math.e),
        None if soft_cap is None else soft_cap * math.log2(math.e),
        window,
        least_keys,
        KV_HEADS=kv_heads,
        GROUP=group,
        HEAD_SIZE=head_size,
        BLOCK_SIZE=block_size,
        TILE_TOKENS=tile_tokens,
        ROWS=blocking.rows,
        KEYS=blocking.keys,
        FEATURES=features,
        num_warps=blocking.warps,
        num_stages=blocking.stages,
        **card.overlap,
    )
    if splits > 1:
        merge_kernel[(heads, num_tiles)](
            out,
            partials,
            tiles,
            window,
            least_keys,
            splits,
            HEAD_SIZE=head_size,
            TILE_TOKENS=tile_tokens,
            KEYS=blocking.keys,
            FEATURES=features,
            **card.overlap,
        )


@cache
def _blocking(tile_tokens: int, group: int, features: int, element_size: int, shared_memory: int) -> Blocking:
    if element_size > 2:
        return _SMALLEST
    long = _LONG_LARGE if shared_memory >= _LARGE_SHARED_MEMORY else _LONG
    table = _SHORT if tile_tokens == SHORT_TILE_TOKENS else long
    blocking = table.get(max(128, features * element_size), _SMALLEST)
    return blocking._replace(rows=min(blocking.rows, max(16, ceil_power_of_2(tile_tokens * group))))


def _splitting(programs: int, block_keys: int, multiprocessors: int) -> tuple[int, int]:
    """The most splits of a context, and the fewest keys that are worth a split."""
    splits = min(max(_PROGRAMS_PER_MULTIPROCESSOR * multiprocessors // programs, 1), MAX_SPLITS.value)
    return splits, block_keys * ceil_div(4 * programs, multiprocessors)
