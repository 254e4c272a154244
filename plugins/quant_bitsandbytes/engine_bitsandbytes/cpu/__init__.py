"""On the CPU, with Numba. `reference` has the same functions."""

from array import array

import torch
from torch import Tensor

from engine.kernels import Routing, Tensors
from engine.kernels.cpu import (
    UNIT,
    address,
    decoded_grouped_linear,
    decoded_linear,
    decoded_lookup,
    round_activations,
)
from engine_bitsandbytes.cpu.decoders import COLUMN_ORDER, ExactDecoder, RoundedDecoder
from engine_bitsandbytes.layout import RUN, Layout
from engine_bitsandbytes.tables import TABLES

# Of the multipliers that fit a byte, these round each table least: by under 0.4% of its largest value.
_MULTIPLIERS = {"nf4": 112, "fp4": 120}
# Never freed: decoders and recordings hold only their addresses.
_FLOATS = {name: array("f", table) for name, table in TABLES.items()}
_BYTES = {name: array("b", [round(each * _MULTIPLIERS[name]) for each in TABLES[name]]) for name in TABLES}


def linear(x: Tensor, layout: Layout, tensors: Tensors, exact: bool) -> Tensor:
    x, decoder = _prepare(x, layout, tensors, exact)
    return decoded_linear(x, decoder, (layout.rows, x.shape[1]), torch.float32)


def grouped_linear(
    x: Tensor, layout: Layout, tensors: Tensors, slots: Tensor | None, routing: Routing, exact: bool
) -> Tensor:
    num_slots = len(tensors["codes"])
    x, decoder = _prepare(x, layout, tensors, exact, num_slots)
    shape = num_slots, layout.rows, x.shape[1]
    return decoded_grouped_linear(x, decoder, shape, torch.float32, slots, routing)


def lookup(token_ids: Tensor, layout: Layout, tensors: Tensors, dtype: torch.dtype) -> Tensor:
    shape = layout.rows, layout.columns
    return decoded_lookup(token_ids, _exact_decoder(layout, tensors), shape, torch.float32).to(dtype)


def _exact_decoder(layout: Layout, tensors: Tensors, *stack: int) -> ExactDecoder:
    rows, columns, span = layout.rows, layout.columns, layout.span
    codes = address(tensors["codes"], torch.int32, (*stack, rows, columns // 8))
    scales = address(tensors["scales"], torch.float32, (*stack, rows, columns // span))
    table = _FLOATS[layout.quant_type].buffer_info()[0]
    return ExactDecoder(codes, scales, table, rows, columns, span_shift=span // RUN - 1)


def _prepare(
    x: Tensor, layout: Layout, tensors: Tensors, exact: bool, *stack: int
) -> tuple[Tensor, ExactDecoder | RoundedDecoder]:
    """The fastest decoder that will do, and the activations as it takes them."""
    address(x, torch.float32, (x.shape[0], layout.columns))
    decoder = _exact_decoder(layout, tensors, *stack)
    if exact or layout.columns % UNIT:
        return x, decoder
    decoder = decoder._replace(table=_BYTES[layout.quant_type].buffer_info()[0])
    rounded = RoundedDecoder(*decoder, grain=1 / _MULTIPLIERS[layout.quant_type])
    return round_activations(x, RUN, COLUMN_ORDER, is_coarse=True), rounded
