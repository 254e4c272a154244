"""How a step's tokens and the paged KV cache are described to kernels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

__all__ = ["Ints", "PagedCache", "TokenLayout"]

Ints: TypeAlias = "NDArray[np.int32]"

SHORT_TILE_TOKENS = 4
LONG_TILE_TOKENS = 64
# A run of up to this many tokens is bound by reading its context, a longer one by arithmetic.
SHORT_RUN_TOKENS = 16
TILE_FIELDS = 4


@dataclass(frozen=True, slots=True)
class TokenLayout:
    """Where each row of a step's activations belongs. All tensors are int32 and contiguous.

    A sequence's rows are adjacent and at consecutive positions. Attention works on *tiles* of such rows,
    each `(first row, number of rows, sequence, position of the first row)`. Every row is in exactly one
    tile. Padding rows have sequence -1: they write no cache and attend to nothing, which gives zeros.
    Padding tiles have no rows.
    """

    positions: Tensor  # [tokens]
    sequences: Tensor  # [tokens]
    short_tiles: Tensor  # [tiles, 4], of up to SHORT_TILE_TOKENS rows
    long_tiles: Tensor  # [tiles, 4], of up to LONG_TILE_TOKENS rows
    sequence_lengths: Tensor  # [sequences]: all known tokens, with those that later steps will compute


@dataclass(frozen=True, slots=True)
class PagedCache:
    """One layer's keys and values, with their block table.

    Position `p` of sequence `s` is row `p % block_size` of block `blocks[table_starts[s] + p // block_size]`.
    Rows that were never written hold anything, NaN included. A table lacks the blocks that lie wholly before
    its layer's window, so its start can be negative.

    Keys and values have the model's dtype, or are float8_e4m3fn or float8_e5m2 without a scale. Those are
    rounded from float32 to nearest even, and saturate. NaN stays NaN.
    """

    keys: Tensor  # [blocks, kv heads, block size, head size]; blocks are contiguous, but may lie apart
    values: Tensor  # with the same strides
    blocks: Tensor  # int32: the sequences' block tables, end to end
    table_starts: Tensor  # int32 [sequences]


def cut_tiles(first_positions: Ints, lengths: Ints, num_padding_rows: int = 0) -> tuple[Ints, Ints]:
    """The short and the long tiles of sequences that lie end to end, followed by padding rows."""
    runs = np.empty((len(lengths) + 1, TILE_FIELDS), np.int32)
    runs[0, 0], runs[1:, 0] = 0, lengths.cumsum()
    runs[:-1, 1], runs[:-1, 2], runs[:-1, 3] = lengths, np.arange(len(lengths)), first_positions
    runs[-1, 1:] = num_padding_rows, -1, 0
    is_long = (runs[:, 1] > SHORT_RUN_TOKENS) & (runs[:, 2] >= 0)
    long_tiles = _cut(runs[is_long], LONG_TILE_TOKENS)
    # Late positions see the most keys; starting them first evens out the end of the launch.
    return _cut(runs[~is_long], SHORT_TILE_TOKENS), long_tiles[np.argsort(-long_tiles[:, 3], kind="stable")]


def max_long_tiles(num_tokens: int) -> int:
    """The most long tiles that any batch of this many tokens is cut into."""
    return num_tokens // (SHORT_RUN_TOKENS + 1)


def _cut(runs: Ints, tile_tokens: int) -> Ints:
    counts = -(-runs[:, 1] // tile_tokens)
    tiles = runs.repeat(counts, axis=0)
    skipped = (np.arange(len(tiles)) - (counts.cumsum() - counts).repeat(counts)) * tile_tokens
    tiles[:, 0] += skipped
    tiles[:, 1] = np.minimum(tiles[:, 1] - skipped, tile_tokens)
    tiles[:, 3] += skipped
    return tiles
