"""How a weight format plugs into the matmul kernels: one Triton function that decodes a tile of a matrix."""

from collections.abc import Callable
from dataclasses import dataclass

import triton
import triton.language as tl


@dataclass(frozen=True, slots=True)
class TileDecoder:
    """Reads a stack of matrices of `num_rows` rows, for the toolkit's `decoded_*` functions.

    `decode(tensors, slot, rows, first_column, WIDTH, *constants)` is a `triton.jit` function:

    - `tensors` is a tuple of pointers to the format's tensors, which are contiguous;
    - `slot` is the matrix's int64 place in the stack, never negative;
    - `rows` is an int64 `[height, 1]` column of row numbers, all inside the matrix;
    - `WIDTH` is a `tl.constexpr` power of two from 32 up, and `first_column` a multiple of it;
    - each of `constants` arrives as a `tl.constexpr`.

    It returns the `[height, WIDTH]` tile in any float type, which is then rounded to that of the activations.
    Where the tile overhangs the last column, it must read nothing and give finite values.
    A value that many columns share, such as a scale, should be loaded once and broadcast: Triton would stage
    every copy in shared memory. The tile goes straight to the tensor cores, rather than through shared
    memory, if its values depend on loads and constants alone: `tl.arange` may give addresses, not shifts.
    """

    decode: Callable[..., tl.tensor]
    num_rows: int
    constants: tuple[int | tuple[int, ...], ...] = ()
    most_fused_tokens: int = 128
    """A power of two. More tokens go to cuBLAS, so the costlier the decoding, the lower this should be."""


@triton.jit
def decode_dense(
    tensors: tl.tuple,
    slot: tl.tensor,
    rows: tl.tensor,
    first_column: tl.tensor,
    WIDTH: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    columns = first_column + tl.arange(0, WIDTH)[None, :]
    inside = (columns < COLUMNS) | (COLUMNS % WIDTH == 0)
    row_starts = tensors[0] + slot * SLOT_STRIDE + rows * COLUMNS
    return tl.load(row_starts + columns, inside, 0.0, eviction_policy="evict_first")
