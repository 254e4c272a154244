"""Dense linear layers: cuBLAS, except for the few rows at which reading the weight is all the work."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from engine.kernels.gpu.block_product import FLOAT32_BLOCKING, Blocking, multiply_block, one_row_blocking
from engine.kernels.gpu.launch import await_inputs, card_of, ceil_div, prefetch
from engine.kernels.gpu.tile_decoder import decode_dense

_SIXTEEN_ROWS = Blocking(rows=16, outputs=64, inputs=128, warps=4, stages=6)
_THIRTY_TWO_ROWS = _SIXTEEN_ROWS._replace(rows=32)
_PREFETCHED_INPUTS, _PREFETCH_STRIDE = tl.constexpr(512), tl.constexpr(32)


def linear(x: Tensor, weight: Tensor, exact: bool) -> Tensor:
    weight = weight.to(x.dtype)
    blocking = _blocking(x, weight)
    return functional.linear(x, weight) if blocking is None else _multiply(x, weight, blocking)


def _blocking(x: Tensor, weight: Tensor) -> Blocking | None:
    """None where cuBLAS is the better choice."""
    if x.dtype == torch.float32:
        # cuBLAS would round, if the process has allowed it to.
        return FLOAT32_BLOCKING if torch.backends.cuda.matmul.fp32_precision == "tf32" else None
    rows, (outputs, inputs) = x.shape[0], weight.shape
    if rows == 1:
        return one_row_blocking(inputs)
    card = card_of(x.device)
    blocking = _SIXTEEN_ROWS if rows <= 16 else _THIRTY_TWO_ROWS
    # A smaller weight gives too few programs, or too short ones, to draw the memory's full bandwidth.
    fills_card = 3 * ceil_div(outputs, blocking.outputs) >= card.multiprocessors and inputs >= 2048
    return blocking if card.is_large and rows <= blocking.rows and fills_card else None


def _multiply(x: Tensor, weight: Tensor, blocking: Blocking) -> Tensor:
    rows, (outputs, inputs) = x.shape[0], weight.shape
    out, card = x.new_empty((rows, outputs)), card_of(x.device)
    _matmul_kernel[(ceil_div(outputs, blocking.outputs), ceil_div(rows, blocking.rows))](
        x.contiguous(),
        weight.contiguous(),
        out,
        rows,
        outputs,
        INPUTS=inputs,
        EARLY_PROGRAMS=4 * card.multiprocessors,
        **blocking.options,
        **card.options,
    )
    return out


@triton.jit(do_not_specialize=["num_rows", "num_outputs"])
def _matmul_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    num_outputs: tl.tensor,
    INPUTS: tl.constexpr,
    EARLY_PROGRAMS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    WEIGHT_LEADS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    outputs = tl.program_id(0).to(tl.int64) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)[:, None]
    rows = tl.program_id(1).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    is_live, read = rows < num_rows, tl.minimum(outputs, num_outputs - 1)
    if OVERLAP and tl.program_id(0) + tl.program_id(1) * tl.num_programs(0) < EARLY_PROGRAMS:
        # The memory is idle during the small kernels that come before a linear layer.
        inputs = tl.arange(0, max(BLOCK_INPUTS, _PREFETCHED_INPUTS) // _PREFETCH_STRIDE) * _PREFETCH_STRIDE
        prefetch(weight + read * INPUTS + tl.minimum(inputs, INPUTS - 1)[None, :])
    await_inputs(OVERLAP)
    sums = multiply_block(
        x, rows, is_live, (weight,), 0, read, decode_dense, (0, INPUTS), INPUTS, BLOCK_INPUTS, WEIGHT_LEADS
    )
    tl.store(out + rows[None, :] * num_outputs + outputs, sums, (outputs < num_outputs) & is_live[None, :])
