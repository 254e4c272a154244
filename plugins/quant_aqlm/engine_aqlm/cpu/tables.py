"""Multiplies few tokens by 8-bit codes without decoding them.

A *table* holds the products of one group of a token with all entries of a codebook, so a code costs one
addition however long its group is. That adds a result's terms in another order than decoding does.
"""

import numpy as np

from engine.kernels.cpu import (
    ROW_PADDING,
    ROWS_AHEAD,
    Bytes,
    Floats,
    Matrix,
    Panel,
    corner,
    inlined,
    multiply,
    multiply_decoded,
    pointer_to,
    prefetch,
    routine,
)
from engine_aqlm.cpu.decoder import AqlmDecoder, codes_at, find_part, part_books

CODE_BITS = 8
MOST_BOOK_FLOATS = 1 << 16  # of a part, which must fit the scratch
PANEL_ROWS = 8192  # each panel makes its own tables
_ENTRIES = 1 << CODE_BITS
_TABLES = 32  # at a time, which about fit the first-level cache
_FEW_TOKENS = 2


class TableDecoder(AqlmDecoder):
    def multiply(self, panel: Panel) -> None:
        if panel.tokens > _FEW_TOKENS or panel.rows < _ENTRIES:
            multiply_decoded(self, panel)
            return
        start, end = panel.first_row, panel.first_row + panel.rows
        while start < end:
            part = find_part(self, start)
            stop, books = min(self.part_ends[part], end), _transpose_books(self, panel, part)
            for token in range(panel.tokens):
                _multiply_token(self, panel, books, token, start, stop)
            start = stop


@routine
def _transpose_books(decoder: AqlmDecoder, panel: Panel, part: int) -> Matrix:
    """With a column for each entry, in the scratch behind the tables."""
    size, entries = decoder.group_size, decoder.num_codebooks * _ENTRIES
    source = part_books(decoder, panel.slot, part)
    books = Matrix(panel.scratch + _TABLES * _ENTRIES, entries + ROW_PADDING)
    for entry in range(entries):
        for index in range(size):
            books.start[index * books.stride + entry] = source[entry * size + index]
    return books


@inlined
def _look_up(tables: Floats, codes: Bytes, count: int) -> np.float32:
    # Loads are what limits this, so codes come four at a time.
    a = b = c = d = np.float32(0)
    for quad in range(count // 4):
        table, four = tables + 4 * quad * _ENTRIES, pointer_to("int32", codes)[quad]
        a += table[four & 0xFF]
        b += table[_ENTRIES + (four >> 8 & 0xFF)]
        c += table[2 * _ENTRIES + (four >> 16 & 0xFF)]
        d += table[3 * _ENTRIES + (four >> 24 & 0xFF)]
    for index in range(count - count % 4, count):
        a += tables[index * _ENTRIES + codes[index]]
    return (a + b) + (c + d)


@routine
def _multiply_token(
    decoder: AqlmDecoder, panel: Panel, books: Matrix, token: int, start: int, end: int
) -> None:
    size, num_books = decoder.group_size, decoder.num_codebooks
    tables, at_once = Matrix(panel.scratch, num_books * _ENTRIES), _TABLES // num_books
    out = corner(panel.out, token, -panel.first_row).start
    for row in range(start, end):
        out[row] = 0
    for first in range(0, decoder.num_groups, at_once):
        x, groups = corner(panel.x, token, first * size), min(at_once, decoder.num_groups - first)
        multiply(tables, Matrix(x.start, size), 1, books, groups, tables.stride, size, False, None)
        for row in range(start, end):
            codes = codes_at(decoder, panel.slot, row, first)
            # From memory for a later pass over the rows, and from an outer cache for this one.
            prefetch(codes + 2 * _TABLES)
            prefetch(codes_at(decoder, panel.slot, row + ROWS_AHEAD, first))
            if groups == at_once:  # a constant count unrolls
                out[row] += _look_up(tables.start, codes, at_once * num_books)
            else:
                out[row] += _look_up(tables.start, codes, groups * num_books)
    for row in range(start, end):
        out[row] *= decoder.scales[panel.slot * decoder.rows + row]
