"""Linear layers over grouped integers, in the layout of `engine.kernels.integers`."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.cpu.decoders import Decoder
from engine.kernels.cpu.grouped_matmul import decoded_grouped_linear
from engine.kernels.cpu.integer_decoders import ExactIntegers, RoundedIntegers
from engine.kernels.cpu.matmul import decoded_linear
from engine.kernels.cpu.reordering import reorder, reorder_pairs
from engine.kernels.cpu.rounding import UNIT, ColumnOrder, round_activations
from engine.kernels.cpu.tensors import FLOAT, INT, address
from engine.kernels.integers import RUN_WORDS, WORD_BITS, IntLayout, Tensors
from engine.kernels.operands import Routing

_SPANS = 128, 64, 32
_ORDER = ColumnOrder(high_byte=16, second_vector=8, upper_words=4)


def int_linear(x: Tensor, layout: IntLayout, tensors: Tensors, exact: bool) -> Tensor:
    _check_inputs(x, layout, tensors)
    if layout.is_reordered:
        x = reorder(x, tensors["order"])
    x, decoder = _prepare(x, layout, tensors, exact)
    return decoded_linear(x, decoder, (layout.rows, x.shape[1]), tensors["scales"].dtype)


def int_grouped_linear(
    x: Tensor, layout: IntLayout, tensors: Tensors, slots: Tensor | None, routing: Routing, exact: bool
) -> Tensor:
    num_slots = tensors["codes"].shape[0]
    _check_inputs(x, layout, tensors, num_slots)
    if layout.is_reordered:
        x = reorder_pairs(x, tensors["order"], slots, routing)
    x, decoder = _prepare(x, layout, tensors, exact, num_slots)
    shape = num_slots, layout.rows, x.shape[1]
    return decoded_grouped_linear(x, decoder, shape, tensors["scales"].dtype, slots, routing)


def _check_inputs(x: Tensor, layout: IntLayout, tensors: Tensors, *stack: int) -> None:
    address(x, FLOAT, (x.shape[0], layout.columns))
    if layout.is_reordered:
        address(tensors["order"], INT, (*stack, layout.stored_columns))


def _prepare(
    x: Tensor, layout: IntLayout, tensors: Tensors, exact: bool, *stack: int
) -> tuple[Tensor, Decoder]:
    """The decoder that suits the layout, and the activations as it takes them."""
    bits, rows, columns, group_size = layout.bits, layout.rows, layout.stored_columns, layout.group_size
    scales, by_group = tensors["scales"], (*stack, rows, layout.num_groups)
    matrix = (
        address(tensors["codes"], torch.int16, (*stack, rows, columns * bits // WORD_BITS)),
        address(scales, scales.dtype, by_group),
        address(tensors["zeros"], torch.uint8, by_group),
        bits,
        rows,
        columns,
        layout.num_groups,
    )
    if group_size is None:
        return x, ExactIntegers(*matrix, 0, address(tensors["groups"], INT, (*stack, columns // RUN_WORDS)))
    span = math.gcd(max(_SPANS), group_size, columns)
    if exact or span not in _SPANS or columns % UNIT:
        return x, ExactIntegers(*matrix, group_size, 0)
    if x.shape[1] < columns:
        x = functional.pad(x, (0, columns - x.shape[1]))
    return round_activations(x, span, _ORDER), RoundedIntegers(*matrix, group_size // span, span)
