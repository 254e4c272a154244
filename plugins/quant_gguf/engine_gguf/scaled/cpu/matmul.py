"""Checks the tensors, and hands the toolkit a decoder for them."""

from array import array
from functools import cache

import torch
from torch import Tensor

from engine.kernels import Routing, Tensors
from engine.kernels.cpu import address, decoded_grouped_linear, decoded_linear, decoded_lookup
from engine_gguf.scaled.cpu.decoders import ExactDecoder
from engine_gguf.scaled.cpu.scales import SCALE_TYPES
from engine_gguf.scaled.layout import Layout

_STORED = torch.float16


def linear(x: Tensor, layout: Layout, tensors: Tensors, exact: bool) -> Tensor:
    return decoded_linear(x, _make_decoder(layout, tensors), (layout.rows, layout.columns), _STORED)


def grouped_linear(
    x: Tensor, layout: Layout, tensors: Tensors, slots: Tensor | None, routing: Routing, exact: bool
) -> Tensor:
    """Every tensor has a leading axis of slots."""
    num_slots = tensors["codes"].shape[0]
    decoder, shape = _make_decoder(layout, tensors, num_slots), (num_slots, layout.rows, layout.columns)
    return decoded_grouped_linear(x, decoder, shape, _STORED, slots, routing)


def lookup(token_ids: Tensor, layout: Layout, tensors: Tensors, dtype: torch.dtype) -> Tensor:
    shape = layout.rows, layout.columns
    return decoded_lookup(token_ids, _make_decoder(layout, tensors), shape, _STORED).to(dtype)


def _make_decoder(layout: Layout, tensors: Tensors, *stack: int) -> ExactDecoder:
    scheme, columns, rows = layout.scheme, layout.columns, (*stack, layout.rows)
    pair = (2,) if scheme.has_offsets else ()
    high_codes = factors = 0
    if scheme.bits == 6:
        high_codes = address(tensors["high_codes"], torch.int16, (*rows, columns // 8))
    elif scheme.bits != scheme.low_bits:
        high_codes = address(tensors["high_codes"], torch.int32, (*rows, columns // 32))
    if scheme.has_factors and scheme.bits == 2:
        factors = address(tensors["factors"], torch.uint8, (*rows, columns // scheme.span))
    elif scheme.has_factors:
        factors = address(tensors["factors"], torch.int8, (*rows, columns // scheme.span, *pair))
    scale_dtype = torch.float16 if scheme.scale_type == "float16" else torch.uint8
    return ExactDecoder(
        codes=address(tensors["codes"], torch.int16, (*rows, columns * scheme.low_bits // 16)),
        high_codes=high_codes,
        table=_in_memory(scheme.table).buffer_info()[0],
        scales=address(tensors["scales"], scale_dtype, (*rows, columns // scheme.block, *pair)),
        factors=factors,
        scale_type=SCALE_TYPES.index(scheme.scale_type),
        has_offsets=scheme.has_offsets,
        block_spans=scheme.block // scheme.span,
        zero=scheme.zero,
        rows=layout.rows,
        columns=columns,
        bits=scheme.bits,
        span_shift=scheme.span.bit_length() - 1,
        has_table=bool(scheme.table),
    )


@cache
def _in_memory(table: tuple[int, ...]) -> "array[int]":
    """Never freed, because a recording may hold the address."""
    return array("b", table)
