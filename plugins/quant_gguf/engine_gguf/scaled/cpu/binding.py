"""Checks the tensors, and makes a decoder for them."""

from array import array
from functools import cache

import torch

from engine.kernels import Tensors
from engine.kernels.cpu import UNIT, address
from engine_gguf.cpu_products import STORED
from engine_gguf.scaled.cpu.decoders import COLUMN_ORDERS, ExactDecoder
from engine_gguf.scaled.cpu.scales import SCALE_TYPES
from engine_gguf.scaled.layout import Layout, Scheme

_MOST_UNSIGNED_BITS = 6
# Never freed or replaced, as a cache's entry may be: decoders and recordings hold only their addresses.
_TABLES: dict[Scheme, "array[int]"] = {}


def make_decoder(layout: Layout, tensors: Tensors, *stack: int) -> ExactDecoder:
    scheme, columns, rows = layout.scheme, layout.columns, (*stack, layout.rows)
    if columns % max(scheme.block, UNIT // 2):
        raise ValueError(f"{columns} columns are not whole blocks")
    pair, scale_dtype = (
        (2,) if scheme.has_offsets else (),
        STORED if scheme.scale_type == "float16" else torch.uint8,
    )
    codes = address(tensors["codes"], torch.int16, (*rows, columns * scheme.low_bits // 16))
    scales = address(tensors["scales"], scale_dtype, (*rows, columns // scheme.block, *pair))
    high_codes = factors = 0
    if scheme.bits == 6:
        high_codes = address(tensors["high_codes"], torch.int16, (*rows, columns // 8))
    elif scheme.bits != scheme.low_bits:
        high_codes = address(tensors["high_codes"], torch.int32, (*rows, columns // 32))
    if scheme.has_factors and scheme.bits == 2:
        factors = address(tensors["factors"], torch.uint8, (*rows, columns // scheme.span))
    elif scheme.has_factors:
        factors = address(tensors["factors"], torch.int8, (*rows, columns // scheme.span, *pair))
    return ExactDecoder(codes, high_codes, scales, factors, layout.rows, columns, *_describe(scheme))


@cache
def _describe(scheme: Scheme) -> tuple[int, ...]:
    """A decoder's fields from `table` on."""
    bits, zero = scheme.bits, scheme.zero
    if scheme.table:
        # Narrow values multiply faster, if they are unsigned.
        zero = -min(scheme.table)
        bits = (max(scheme.table) + zero).bit_length()
        if bits > _MOST_UNSIGNED_BITS:
            bits, zero = 8, 0
    table = _TABLES.setdefault(scheme, array("b", [value + zero for value in scheme.table])).buffer_info()[0]
    span = min(scheme.span, max(COLUMN_ORDERS))
    block_shift, scale_type = (scheme.block // span).bit_length() - 1, SCALE_TYPES.index(scheme.scale_type)
    flags = scheme.has_offsets, scheme.has_factors
    return table, scheme.bits, bits, zero, span, block_shift, scale_type, *flags
