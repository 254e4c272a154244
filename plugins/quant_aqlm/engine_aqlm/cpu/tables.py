"""Multiplies few tokens by 8-bit codes without decoding them.

A *table* holds the products of one group of a token with all entries of a codebook, so a code costs one
addition however long its group is. That adds a result's terms in another order than decoding does.
"""

import numpy as np

from engine.kernels.cpu import (
    ROW_PADDING,
    Bytes,
    Floats,
    Matrix,
    Panel,
    corner,
    inlined,
    multiply,
    multiply_decoded,
    prefetch,
    routine,
)
from engine_aqlm.cpu.decoder import AqlmDecoder, codes_at, find_part, part_books

CODE_BITS = 8
MOST_BOOK_FLOATS = 1 << 16  # of a part, which must fit the scratch
PANEL_ROWS = 8192  # each panel makes its own tables
_ENTRIES = 1 << CODE_BITS
_TABLES = 32  # at a time, which about fit the first-level cache
_ROWS_AHEAD = 16


class TableDecoder(AqlmDecoder):
    def multiply(self, panel: Panel) -> None:
        if panel.tokens > 1 or panel.rows < _ENTRIES:
            multiply_decoded(self, panel)
            return
        start, end = panel.first_row, panel.first_row + panel.rows
        while start < end:
            part = find_part(self, start)
            stop = min(self.part_ends[part], end)
            _multiply_part(self, panel, part, start, stop)
            start = stop


@inlined
def _look_up(tables: Floats, codes: Bytes, count: int) -> float:
    # Four sums, as one would wait on each addition.
    a = b = c = d = np.float32(0)
    for quad in range(count // 4):
        table, code = tables + 4 * quad * _ENTRIES, codes + 4 * quad
        a += table[code[0]]
        b += table[_ENTRIES + code[1]]
        c += table[2 * _ENTRIES + code[2]]
        d += table[3 * _ENTRIES + code[3]]
    for index in range(count - count % 4, count):
        a += tables[index * _ENTRIES + codes[index]]
    return (a + b) + (c + d)


@routine
def _multiply_part(decoder: AqlmDecoder, panel: Panel, part: int, start: int, end: int) -> None:
    size, width = decoder.group_size, decoder.num_codebooks * _ENTRIES
    tables, books = Matrix(panel.scratch, width), part_books(decoder, panel.slot, part)
    transposed = Matrix(panel.scratch + _TABLES * _ENTRIES, width + ROW_PADDING)
    for entry in range(width):
        for index in range(size):
            transposed.start[index * transposed.stride + entry] = books[entry * size + index]

    out, at_once = panel.out.start + -panel.first_row, _TABLES // decoder.num_codebooks
    for row in range(start, end):
        out[row] = 0
    for first in range(0, decoder.num_groups, at_once):
        groups = min(at_once, decoder.num_groups - first)
        multiply(
            tables,
            Matrix(panel.x.start + first * size, size),
            1,
            transposed,
            groups,
            width,
            size,
            False,
            None,
        )
        for row in range(start, end):
            prefetch(codes_at(decoder, panel.slot, row + _ROWS_AHEAD, first))
            codes = codes_at(decoder, panel.slot, row, first)
            if groups == at_once:
                out[row] += _look_up(tables.start, codes, at_once * decoder.num_codebooks)
            else:
                out[row] += _look_up(tables.start, codes, groups * decoder.num_codebooks)
    for row in range(start, end):
        out[row] *= decoder.scales[panel.slot * decoder.rows + row]
