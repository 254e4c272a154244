"""`multiply_rounded` for many tokens, rounded coarsely, and spans of up to 32 columns.

Codes are unpacked once for all tokens, with a row in each lane. A whole span's products can then be added
as integers, and nothing is ever added across lanes.
"""

import numpy as np

from engine.kernels.cpu.byte_tiles import QUAD, STRIP_ROWS, WIDEST_CODE, Interleaved, add_span
from engine.kernels.cpu.codegen import inlined, routine
from engine.kernels.cpu.decoders import Decoder
from engine.kernels.cpu.panels import Panel, even_share
from engine.kernels.cpu.pointers import Bytes, Floats, local_floats, pointer_to
from engine.kernels.cpu.products import Matrix, corner
from engine.kernels.cpu.rounded_panels import line_units, multiply_rounded, read_token
from engine.kernels.cpu.rounding import UNIT, WORDS, RoundedRow
from engine.kernels.cpu.tiles import load_transposed
from engine.kernels.cpu.vector_math import fill, rescale
from engine.kernels.cpu.vectors import Vector, reinterpret, store

_TILE_TOKENS = 4
_FEW_TOKENS = 2  # which do not repay the unpacking
_CHUNK_BYTES = 16 << 10  # of unpacked codes at a time, which fit the first-level cache
_CHUNK_SCALES = _CHUNK_BYTES // 16  # at the shortest span
_LINE = STRIP_ROWS * QUAD  # bytes, for a quad of every row
_SQUARE = WORDS * WORDS
_SIGN = 0x80
_PACE_BITS = 8  # after the point


@inlined
def _unit_bytes(decoder: Decoder) -> int:
    """Of a strip, unpacked."""
    return STRIP_ROWS * UNIT * (2 if decoder.bits > WIDEST_CODE else 1)


@inlined
def _store_nibbles(codes: Bytes, quads: Vector) -> None:
    store(codes, quads & 15)
    store(codes + _LINE, quads >> 4)


@inlined
def _unpack_unit(decoder: Decoder, codes: Bytes, row: int, last_row: int, unit: int) -> None:
    """Of eight rows, or fewer, with the last one repeated."""
    firsts, seconds = local_floats(_SQUARE), local_floats(_SQUARE)
    for index in range(WORDS):
        first, second = decoder.read_codes(min(row + index, last_row), unit)
        if decoder.bits <= 4:  # one transposition serves both
            first = reinterpret(reinterpret(first, np.int32) | reinterpret(second, np.int32) << 4, np.uint8)
        store(firsts + index * WORDS, reinterpret(first, np.float32))
        store(seconds + index * WORDS, reinterpret(second, np.float32))
    for vector in range(1 if decoder.bits <= 4 else 2):
        columns = load_transposed(seconds if vector else firsts, WORDS)
        for lane in range(WORDS):
            quads, line = reinterpret(columns[lane], np.uint8), 2 * lane + vector
            if decoder.bits == 8:
                quads ^= _SIGN
            if decoder.bits > WIDEST_CODE:
                _store_nibbles(codes + 2 * line * _LINE, quads)
            elif decoder.bits <= 4:
                _store_nibbles(codes + line * _LINE, quads)
            else:
                store(codes + line * _LINE, quads)


@inlined
def _unpack_chunk(decoder: Decoder, codes: Bytes, row: int, rows: int, first: int, units: int) -> None:
    for lane in range(0, rows, WORDS):
        for unit in range(units):
            target = codes + unit * _unit_bytes(decoder) + lane * QUAD
            _unpack_unit(decoder, target, row + lane, row + rows - 1, first + unit)


@routine
def _interleave(target: Floats, source: Matrix, count: int) -> None:
    """Some columns of a strip's floats, in whole squares."""
    for row in range(0, STRIP_ROWS, WORDS):
        for first in range(0, count, WORDS):
            columns = load_transposed(corner(source, row, first).start, source.stride)
            for index in range(WORDS):
                store(target + (first + index) * STRIP_ROWS + row, columns[index])


@inlined
def _read_strip_scales(decoder: Decoder, scales: Matrix, offsets: Matrix, row: int, rows: int) -> None:
    decoder.read_scales(scales.start, offsets.start, row, rows)
    if decoder.bits == 8:  # unpacking makes those codes unsigned
        for at in range(rows * scales.stride):
            offsets.start[at] -= np.float32(_SIGN) * scales.start[at]
    # What was left in the place of missing rows might be subnormal, and so slow.
    for at in range(rows * scales.stride, STRIP_ROWS * scales.stride):
        scales.start[at] = offsets.start[at] = 0


@inlined
def _token_from(decoder: Decoder, panel: Panel, token: int, span: int) -> RoundedRow:
    """A tile that overhangs the panel repeats its last token."""
    x, lane = read_token(decoder, panel, min(token, panel.tokens - 1)), span * (decoder.span // WORDS)
    values = x.values + (lane >> 3) * UNIT + (lane & 7) * QUAD
    return RoundedRow(values, x.multipliers + 2 * lane, x.sums + span, x.scale)


@inlined
def _multiply_chunk(
    decoder: Decoder, panel: Panel, sums: Floats, chunk: Interleaved, first: int, spans: int, next_row: int
) -> None:
    """Meanwhile, prefetch as much of the next strip, evenly and in the order of memory."""
    unit_spans, tiles = UNIT // decoder.span, -(-panel.tokens // _TILE_TOKENS)
    fetched, pace = first // unit_spans * STRIP_ROWS, (STRIP_ROWS << _PACE_BITS) // (unit_spans * tiles)
    due = fetched << _PACE_BITS
    for token in range(0, panel.tokens, _TILE_TOKENS):
        for span in range(spans):
            due += pace
            while fetched << _PACE_BITS < due:
                decoder.prefetch(next_row, fetched)
                fetched += line_units(decoder)
            codes, at = chunk.codes + span * (_unit_bytes(decoder) // unit_spans), span * STRIP_ROWS
            strip, own = Interleaved(codes, chunk.scales + at, chunk.offsets + at), sums + token * STRIP_ROWS
            a = _token_from(decoder, panel, token, first + span)
            b = _token_from(decoder, panel, token + 1, first + span)
            if panel.tokens - token > 2:
                c = _token_from(decoder, panel, token + 2, first + span)
                d = _token_from(decoder, panel, token + 3, first + span)
                add_span(own, strip, (a, b, c, d), decoder.bits, decoder.span)
            else:
                add_span(own, strip, (a, b), decoder.bits, decoder.span)


@routine
def _multiply_interleaved(decoder: Decoder, panel: Panel) -> None:
    spans, unit_spans = decoder.columns // decoder.span, UNIT // decoder.span
    most = even_share(spans, _CHUNK_BYTES // _unit_bytes(decoder) * unit_spans, WORDS)
    floats, num_sums = panel.scratch + _CHUNK_BYTES // 4, (panel.tokens + 1) * STRIP_ROWS
    chunk = Interleaved(pointer_to("uint8", panel.scratch), floats, floats + _CHUNK_SCALES)
    sums = chunk.offsets + _CHUNK_SCALES
    scales = Matrix(sums + num_sums, spans)
    offsets = corner(scales, STRIP_ROWS, 0)
    for start in range(0, panel.rows, STRIP_ROWS):
        row, rows = panel.slot * decoder.rows + panel.first_row + start, min(STRIP_ROWS, panel.rows - start)
        _read_strip_scales(decoder, scales, offsets, row, rows)
        fill(sums, num_sums, 0.0)
        for first in range(0, spans, most):
            count = min(most, spans - first)
            _unpack_chunk(decoder, chunk.codes, row, rows, first // unit_spans, count // unit_spans)
            _interleave(chunk.scales, corner(scales, 0, first), count)
            _interleave(chunk.offsets, corner(offsets, 0, first), count)
            _multiply_chunk(decoder, panel, sums, chunk, first, count, row + STRIP_ROWS)
        for token in range(panel.tokens):
            scale = read_token(decoder, panel, token).scale[0]
            rescale(corner(panel.out, token, start).start, sums + token * STRIP_ROWS, rows, scale)


@inlined
def multiply_coarse(decoder: Decoder, panel: Panel) -> None:
    """`multiply_rounded`, but faster for many tokens. They must be rounded coarsely, in spans of up to 32."""
    if panel.tokens <= _FEW_TOKENS:
        multiply_rounded(decoder, panel)
    else:
        _multiply_interleaved(decoder, panel)
