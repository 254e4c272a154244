"""How attention is cut into programs, for a given model and card."""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from engine.kernels.gpu.cache_codes import open_cache
from engine.kernels.gpu.flash import SLOT_TAIL, attend_kernel, merge_kernel
from engine.kernels.gpu.launch import card_of, ceil_div, ceil_power_of_2
from engine.kernels.layout import LONG_TILE_TOKENS, SHORT_TILE_TOKENS, PagedCache, TokenLayout

_NO_WINDOW = 1 << 30
_MERGED_FEATURES = 128  # by one program


class Blocking(NamedTuple):
    rows: int  # the most (token, query head) pairs in a program
    keys: int
    warps: int
    stages: int


class Blockings(NamedTuple):
    short: Blocking
    short_fp8: Blocking
    long: Blocking
    long_on_large_card: Blocking


# For 16-bit models, by the head size rounded up to a power of two.
_BLOCKINGS = {
    size: Blockings(*(Blocking(*each) for each in row))
    for size, row in {
        64: [(16, 64, 4, 3), (16, 128, 4, 2), (128, 64, 4, 3), (128, 64, 4, 3)],
        128: [(16, 64, 4, 2), (16, 64, 4, 2), (128, 32, 8, 3), (128, 64, 8, 3)],
        256: [(16, 32, 4, 2), (16, 64, 4, 2), (64, 16, 4, 3), (128, 32, 8, 3)],
        512: [(16, 32, 4, 2), (16, 32, 4, 2), (64, 16, 8, 2), (64, 32, 8, 2)],
    }.items()
}
# For larger heads, and for float32, which gets no tensor cores.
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
    keys, values, mantissa = open_cache(cache, torch.int16)
    features = max(32 if mantissa else 16, ceil_power_of_2(head_size))
    blocking = _blocking(tile_tokens, group, features, q.element_size(), bool(mantissa), card.is_large)
    programs_per_tile = kv_heads * ceil_div(tile_tokens * group, blocking.rows)

    if tile_tokens == SHORT_TILE_TOKENS:
        splits, grain = _split_short(
            num_tiles * kv_heads, group * features, blocking.keys, card.multiprocessors
        )
    else:
        splits, grain = _split_long(num_tiles * programs_per_tile, blocking.keys, card.multiprocessors)
    # Few KV heads take more splits to fill the card.
    max_splits = 64 if kv_heads > 2 else 128
    splits = min(splits, max_splits)
    slots = num_tiles * tile_tokens * heads * splits if splits > 1 else 1
    partials = q.new_empty(slots * (features + SLOT_TAIL.value), dtype=torch.float32)

    attend_kernel[(programs_per_tile, num_tiles, splits)](
        q,
        out,
        partials,
        keys,
        values,
        cache.blocks,
        cache.table_starts,
        tiles,
        scale * math.log2(math.e),
        None if soft_cap is None else soft_cap * math.log2(math.e),
        window,
        grain,
        KV_HEADS=kv_heads,
        GROUP=group,
        HEAD_SIZE=head_size,
        BLOCK_SIZE=block_size,
        BLOCK_STRIDE=keys.stride(0),
        TILE_TOKENS=tile_tokens,
        ROWS=blocking.rows,
        KEYS=blocking.keys,
        FEATURES=features,
        MANTISSA=mantissa,
        num_warps=blocking.warps,
        num_stages=blocking.stages,
        **card.options,
    )
    if splits > 1:
        parts = ceil_div(features, _MERGED_FEATURES)
        merge_kernel[(heads * parts, num_tiles, tile_tokens // SHORT_TILE_TOKENS)](
            out,
            partials,
            tiles,
            tile_tokens,
            window,
            grain,
            splits,
            HEAD_SIZE=head_size,
            FEATURES=features,
            PARTS=parts,
            MAX_SPLITS=max_splits,
            **card.options,
        )


@cache
def _blocking(
    tile_tokens: int, group: int, features: int, element_size: int, is_fp8: bool, is_large: bool
) -> Blocking:
    choices = _BLOCKINGS.get(max(features, 64))
    if element_size > 2 or choices is None:
        return _SMALLEST
    if tile_tokens == SHORT_TILE_TOKENS:
        blocking = choices.short_fp8 if is_fp8 else choices.short
    else:
        blocking = choices.long_on_large_card if is_large else choices.long
    rows = max(16, ceil_power_of_2(tile_tokens * group))
    return blocking._replace(rows=rows, warps=4) if rows < blocking.rows else blocking


def _split_short(
    programs: int, token_features: int, block_keys: int, multiprocessors: int
) -> tuple[int, int]:
    """The most splits of a context, and the number of keys that they are multiples of.

    There are far more splits than it takes to fill the card, lest one long context among short ones hold up
    the step. The grain grows with the batch, so that short contexts use few; the others exit at once.
    Each split leaves `token_features` of results for a token, so there are fewer where those are many.
    """
    waves = min(max(16384 // token_features, 2), 16)
    splits = max(waves * multiprocessors // programs, 1)
    return splits, block_keys * ceil_div(4 * programs, multiprocessors)


def _split_long(programs: int, block_keys: int, multiprocessors: int) -> tuple[int, int]:
    """The same for long tiles, whose partial results are large: this is for a few tokens on a long prefix."""
    splits = 2 * multiprocessors // programs if 2 * programs <= multiprocessors else 1
    return splits, 32 * block_keys
