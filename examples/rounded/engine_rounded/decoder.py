import triton
import triton.language as tl

from engine.kernels.gpu import TileDecoder


def make_decoder(rows: int, columns: int) -> TileDecoder:
    return TileDecoder(_decode, num_rows=rows, constants=(rows, columns))


@triton.jit
def _decode(
    tensors: tl.tuple,
    slot: tl.tensor,
    rows: tl.tensor,
    first_column: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    codes, scales = tensors
    rows, columns = slot * ROWS + rows, first_column + tl.arange(0, WIDTH)[None, :]
    return tl.load(codes + rows * COLUMNS + columns, columns < COLUMNS, 0) * tl.load(scales + rows)
