"""Linear layers and experts in FP8."""

from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from engine.kernels.cpu.codegen import I16, Builder, Lowering, NumbaType, Value, constant, inlined, shuffle
from engine.kernels.cpu.grouped_matmul import decoded_grouped_linear
from engine.kernels.cpu.halves import widen_float16
from engine.kernels.cpu.matmul import decoded_linear
from engine.kernels.cpu.panels import ROWS_AHEAD, Panel, multiply_decoded
from engine.kernels.cpu.pointers import Bytes, Floats, prefetch, read
from engine.kernels.cpu.target import MULTIPLIES_BFLOAT16
from engine.kernels.cpu.tensors import FLOAT, address
from engine.kernels.cpu.vectors import Vector, VectorType, add_lanes, fma, load, splat, store
from engine.kernels.cpu.widened import widened_linear
from engine.kernels.fp8 import HALF_MASK, HALF_RATIO, STRIP, Fp8Layout
from engine.kernels.integers import RUN_WORDS, Tensors
from engine.kernels.operands import Routing

_RUN = 2 * RUN_WORDS  # columns
_BYTES_AHEAD = 4096
_WIDENED_TOKENS = 96


def linear(x: Tensor, layout: Fp8Layout, tensors: Tensors, exact: bool) -> Tensor:
    decoder, shape = _decoder_of(layout, tensors), (layout.rows, layout.columns)
    if MULTIPLIES_BFLOAT16 and not exact and len(x) >= _WIDENED_TOKENS:
        return widened_linear(x, decoder, shape)
    return decoded_linear(x, decoder, shape, FLOAT)


def grouped_linear(
    x: Tensor, layout: Fp8Layout, tensors: Tensors, slots: Tensor | None, routing: Routing, exact: bool
) -> Tensor:
    num_slots = len(tensors["codes"])
    decoder, shape = _decoder_of(layout, tensors, num_slots), (num_slots, layout.rows, layout.columns)
    return decoded_grouped_linear(x, decoder, shape, FLOAT, slots, routing)


class _Decoder(NamedTuple):
    codes: Bytes
    scales: Floats
    rows: int
    columns: int
    group_rows: int
    group_columns: int
    num_groups: int

    def decode(self, out: Floats, slot: int, row: int, first: int, count: int) -> None:
        row += slot * self.rows
        codes, group = self.codes + row * self.columns + first, first // self.group_columns
        scales, start = _scales_of(self, row), 0
        while start < count:
            scale, end = scales[group] * HALF_RATIO, min((group + 1) * self.group_columns - first, count)
            for column in range(start, end, STRIP):
                prefetch(codes + ROWS_AHEAD * self.columns + column)
                store(out + column, _read_run(codes + column) * scale)
                store(out + column + _RUN, _read_run(codes + column + _RUN) * scale)
            start, group = end, group + 1

    def multiply(self, panel: Panel) -> None:
        if panel.tokens > 1 or panel.columns < self.columns:
            multiply_decoded(self, panel)
            return
        first = panel.slot * self.rows + panel.first_row
        for row in range(panel.rows):
            panel.out.start[row] = add_lanes(_multiply_row(self, first + row, panel.x.start))


@inlined
def _scales_of(decoder: _Decoder, row: int) -> Floats:
    return decoder.scales + row // decoder.group_rows * decoder.num_groups


@inlined
def _multiply_row(decoder: _Decoder, row: int, x: Floats) -> Vector:
    """One token waits on memory: read the weights once, in order, and decode them in registers."""
    codes, scales = decoder.codes + row * decoder.columns, _scales_of(decoder, row)
    total = splat(0, _RUN)
    for group in range(decoder.num_groups):
        start, even, odd = group * decoder.group_columns, splat(0, _RUN), splat(0, _RUN)
        for column in range(start, min(start + decoder.group_columns, decoder.columns), STRIP):
            prefetch(codes + column + _BYTES_AHEAD)
            even = fma(_read_run(codes + column), load(x + column, _RUN), even)
            odd = fma(_read_run(codes + column + _RUN), load(x + column + _RUN, _RUN), odd)
        total = fma(even + odd, scales[group], total)
    return total * HALF_RATIO


def _decoder_of(layout: Fp8Layout, tensors: Tensors, *stack: int) -> _Decoder:
    return _Decoder(
        codes=address(tensors["codes"], torch.int16, (*stack, *layout.codes_shape)),
        scales=address(tensors["scales"], FLOAT, (*stack, *layout.scales_shape)),
        rows=layout.rows,
        columns=layout.stored_columns,
        group_rows=layout.group_rows,
        group_columns=layout.group_columns,
        num_groups=layout.num_groups,
    )


@intrinsic
def _read_run(typing: Any, codes: NumbaType) -> Lowering:
    """Its values over `HALF_RATIO`. By way of float16, as multiplying float32's subnormals can be slow."""

    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        run, words = read(builder, codes, arguments[0], _RUN), ir.VectorType(I16, _RUN)
        in_order = shuffle(builder, run, run, [*range(0, _RUN, 2), *range(1, _RUN, 2)])
        shifted = builder.shl(builder.sext(in_order, words), constant(words, 7))
        return widen_float16(builder, builder.and_(shifted, constant(words, HALF_MASK)))

    return VectorType(types.float32, _RUN)(codes), emit
