"""Linear layers and experts of grouped integers: the CUDA kernel where it serves, or else a tile decoder."""

import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.gpu import int_matmul
from engine.kernels.gpu.block_product import PACKED_BLOCKINGS
from engine.kernels.gpu.decoded import decoded_linear
from engine.kernels.gpu.grouped import decoded_grouped_linear
from engine.kernels.gpu.int_decoder import int_decoder
from engine.kernels.gpu.launch import await_inputs, card_of, ceil_div
from engine.kernels.integers import IntLayout, Tensors
from engine.kernels.operands import Routing

_EXPERT_BLOCKINGS_LARGE = *PACKED_BLOCKINGS[:-1], PACKED_BLOCKINGS[-1]._replace(outputs=128)
_GATHER_BLOCK, _MOST_HELD_INPUTS = tl.constexpr(4096), tl.constexpr(16384)


def int_linear(x: Tensor, layout: IntLayout, tensors: Tensors, exact: bool) -> Tensor:
    x = _gather(x, tensors["order"]) if layout.is_reordered else x.contiguous()
    weights = _in_order(layout, tensors)
    if (out := int_matmul.multiply(x, layout, weights)) is not None:
        return out
    return decoded_linear(x, int_decoder(layout, weights[1].dtype, x.dtype), weights)


def int_grouped_linear(
    x: Tensor, layout: IntLayout, tensors: Tensors, slots: Tensor | None, routing: Routing, exact: bool
) -> Tensor:
    if not len(x):
        return x.new_empty((0, layout.rows))
    slots = None if slots is None else slots.contiguous()
    x = _gather(x, tensors["order"], routing.experts, slots) if layout.is_reordered else x.contiguous()
    weights = _in_order(layout, tensors)
    if (out := int_matmul.multiply(x, layout, weights, slots, routing)) is not None:
        return out
    decoder = int_decoder(layout, weights[1].dtype, x.dtype)
    blockings = _EXPERT_BLOCKINGS_LARGE if card_of(x.device).is_large else PACKED_BLOCKINGS
    return decoded_grouped_linear(x, decoder, weights, slots, routing, blockings)


def _in_order(layout: IntLayout, tensors: Tensors) -> tuple[Tensor, ...]:
    names = ("codes", "scales", "zeros") if layout.group_size else ("codes", "scales", "zeros", "groups")
    return tuple([tensors[name].contiguous() for name in names])


def _gather(x: Tensor, order: Tensor, experts: Tensor | None = None, slots: Tensor | None = None) -> Tensor:
    """The input of each stored column. Experts have orders of their own, so they get a row for each pair."""
    (tokens, inputs), columns = x.shape, order.shape[-1]
    rows = tokens if experts is None else experts.numel()
    out = x.new_empty((rows, columns))
    _gather_kernel[(rows, ceil_div(columns, _GATHER_BLOCK.value))](
        x.contiguous(),
        order.contiguous(),
        out,
        experts,
        slots,
        PAIRS_PER_ROW=rows // tokens,
        INPUTS=inputs,
        COLUMNS=columns,
        num_warps=8,
        **card_of(x.device).options,
    )
    return out


@triton.jit(do_not_specialize=["slots"])
def _gather_kernel(
    x: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    experts: tl.tensor,
    slots: tl.tensor,
    PAIRS_PER_ROW: tl.constexpr,
    INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _GATHER_BLOCK + tl.arange(0, _GATHER_BLOCK)
    if experts is not None:
        slot = tl.load(experts + row)
        if slots is not None:
            slot = tl.load(slots + slot, slot >= 0, -1)
        if slot < 0:
            return
        order += slot.to(tl.int64) * COLUMNS
    inputs = tl.load(order + columns, columns < COLUMNS, -1)
    # Scattered reads are far quicker from shared memory, so the row goes there, a piece at a time.
    PIECE: tl.constexpr = min(triton.next_power_of_2(INPUTS), _MOST_HELD_INPUTS)
    values = tl.zeros([_GATHER_BLOCK], x.dtype.element_ty)
    for start in tl.static_range(0, INPUTS, PIECE):
        places = start + tl.arange(0, PIECE)
        piece = tl.load(x + row // PAIRS_PER_ROW * INPUTS + places, places < INPUTS)
        values = tl.where(inputs >= start, tl.gather(piece, inputs & PIECE - 1, 0), values)
    tl.store(out + row * COLUMNS + columns, values, columns < COLUMNS)
