"""The layout for the toolkit's Triton kernels: any card, any type, any number of tokens."""

from functools import cache

import torch
import triton
import triton.language as tl

from engine.kernels.gpu import TileDecoder
from engine.kernels.gpu.launch import IS_INTERPRETED
from engine_bitsandbytes.gpu.byte_tables import byte_tables
from engine_bitsandbytes.layout import Layout
from engine_bitsandbytes.tables import TABLES


@cache
def decoder_of(layout: Layout, dtype: torch.dtype) -> TileDecoder:
    """It reads the codes and the scales, in that order. For float32 it rounds nothing."""
    is_exact = dtype == torch.float32 or bool(IS_INTERPRETED)
    if is_exact:
        values = torch.tensor(TABLES[layout.quant_type], dtype=torch.float32, device="cpu")
        table = tuple(values.view(torch.int32).tolist())
    else:
        table = byte_tables(layout.quant_type, torch.float16)
    return TileDecoder(_decode, layout.rows, (layout.rows, layout.columns, layout.span, is_exact, table))


@triton.jit
def _decode(
    tensors: tl.tuple,
    slot: tl.tensor,
    rows: tl.tensor,
    first_column: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPAN: tl.constexpr,
    IS_EXACT: tl.constexpr,
    TABLE: tl.constexpr,
) -> tl.tensor:
    rows += slot * ROWS
    HEIGHT: tl.constexpr = rows.shape[0]
    words = _load_shared(tensors[0], rows, first_column, WIDTH, COLUMNS, 8)
    if IS_EXACT:
        evens = tl.join(_select_pair(words, 0, TABLE), _select_pair(words, 16, TABLE))
        odds = tl.join(_select_pair(words, 8, TABLE), _select_pair(words, 24, TABLE))
    else:
        assembly: tl.constexpr = _byte_picking(TABLE)
        a, b, c, d, e, f, g, h = tl.inline_asm_elementwise(
            assembly, "=h,=h,=h,=h,=h,=h,=h,=h,r", [words], (tl.float16,) * 8, is_pure=True, pack=1
        )
        evens, odds = tl.join(tl.join(a, b), tl.join(e, f)), tl.join(tl.join(c, d), tl.join(g, h))
    # From the order (run, word, half of a byte, byte) to that of the columns.
    values = tl.join(evens, odds).reshape(HEIGHT, WIDTH // 32, 4, 2, 4).permute(0, 1, 4, 2, 3)
    scales = _load_shared(tensors[1], rows, first_column, WIDTH, COLUMNS, SPAN)
    spans = values.reshape(HEIGHT, scales.shape[1], WIDTH // scales.shape[1]).to(tl.float32)
    return (spans * scales[:, :, None]).reshape(HEIGHT, WIDTH)


@triton.jit
def _load_shared(
    tensor: tl.tensor,
    rows: tl.tensor,
    first_column: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    SHARERS: tl.constexpr,
) -> tl.tensor:
    """A tile's part of a tensor that has an entry for every `SHARERS` columns."""
    ENTRIES: tl.constexpr = COLUMNS // SHARERS
    places = first_column // SHARERS + tl.arange(0, max(WIDTH // SHARERS, 1))[None, :]
    return tl.load(tensor + rows * ENTRIES + places, (places < ENTRIES) | (COLUMNS % WIDTH == 0), 0)


@triton.jit
def _select_pair(words: tl.tensor, SHIFT: tl.constexpr, TABLE: tl.constexpr) -> tl.tensor:
    """The float32 values of a byte, along a new axis."""
    codes = tl.join(words >> SHIFT + 4, words >> SHIFT) & 15
    bits = tl.zeros_like(codes)
    for code in tl.static_range(16):
        bits = tl.where(codes == code, TABLE[code], bits)
    return bits.to(tl.float32, bitcast=True)


@triton.constexpr_function
def _byte_picking(table: tuple[int, ...]) -> str:
    """`look_up` of `matmul.cu`, with an output for each value."""

    def pick(name: str, a: int, b: int, c: int, d: int) -> str:
        return (
            f"prmt.b32 {name}, {a}, {b}, places; prmt.b32 other, {c}, {d}, places;"
            f"prmt.b32 {name}, {name}, other, halves;"
        )

    def four_values(first: int) -> str:
        return (
            f"{pick('low', *table[:4])} {pick('high', *table[4:])}"
            f"prmt.b32 other, low, high, 0x4051; mov.b32 {{${first}, ${first + 1}}}, other;"
            f"prmt.b32 other, low, high, 0x6273; mov.b32 {{${first + 2}, ${first + 3}}}, other;"
        )

    return (
        "{ .reg .b32 places, halves, low, high, other; and.b32 places, $8, 0x77777777;"
        "shr.b32 halves, $8, 1; lop3.b32 halves, halves, 0x44444444, 0x32103210, 0xea;"
        f"{four_values(0)} shr.b32 places, places, 16; shr.b32 halves, halves, 16; {four_values(4)} }}"
    )
