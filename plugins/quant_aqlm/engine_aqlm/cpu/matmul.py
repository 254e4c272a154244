"""Checks the tensors, and hands the toolkit a decoder for them."""

from array import array
from functools import cache

import torch
from torch import Tensor

from engine.kernels import Routing, Tensors
from engine.kernels.cpu import PANEL_ROWS, address, decoded_grouped_linear, decoded_linear
from engine_aqlm.cpu import tables
from engine_aqlm.cpu.decoder import AqlmDecoder
from engine_aqlm.layout import Layout


def linear(x: Tensor, layout: Layout, tensors: Tensors, exact: bool) -> Tensor:
    decoder, panel_rows = _choose_decoder(layout, tensors, exact)
    return decoded_linear(x, decoder, (layout.rows, layout.columns), tensors["codebooks"].dtype, panel_rows)


def grouped_linear(
    x: Tensor, layout: Layout, tensors: Tensors, slots: Tensor | None, routing: Routing, exact: bool
) -> Tensor:
    """Every tensor has a leading axis of slots."""
    num_slots, stored = tensors["codes"].shape[0], tensors["codebooks"].dtype
    decoder, panel_rows = _choose_decoder(layout, tensors, exact, num_slots)
    shape = num_slots, layout.rows, layout.columns
    return decoded_grouped_linear(x, decoder, shape, stored, slots, routing, panel_rows)


def _choose_decoder(layout: Layout, tensors: Tensors, exact: bool, *stack: int) -> tuple[AqlmDecoder, int]:
    """With the height of the panels that it wants."""
    scheme, codebooks, num_parts = layout.scheme, tensors["codebooks"], len(layout.part_ends)
    books, entries, size = scheme.num_codebooks, 1 << scheme.code_bits, scheme.group_size
    code_dtype = torch.uint8 if scheme.code_bits <= 8 else torch.int16
    decoder = AqlmDecoder(
        codes=address(tensors["codes"], code_dtype, (*stack, layout.rows, layout.num_groups, books)),
        codebooks=address(codebooks, codebooks.dtype, (*stack, num_parts, books, entries, size)),
        scales=address(tensors["scales"], torch.float32, (*stack, layout.rows)),
        part_ends=_in_memory(layout.part_ends).buffer_info()[0],
        num_parts=num_parts,
        rows=layout.rows,
        num_groups=layout.num_groups,
        book_size=entries * size,
        code_bytes=code_dtype.itemsize,
        num_codebooks=books,
        group_size=size,
    )
    if exact or scheme.code_bits != tables.CODE_BITS or books * entries * size > tables.MOST_BOOK_FLOATS:
        return decoder, PANEL_ROWS
    return tables.TableDecoder(*decoder), tables.PANEL_ROWS


@cache
def _in_memory(numbers: tuple[int, ...]) -> "array[int]":
    """Never freed, because a recording may hold the address."""
    return array("q", numbers)
