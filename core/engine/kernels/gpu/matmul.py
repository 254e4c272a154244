"""Dense linear layers: cuBLAS, except for the few rows at which reading the weight is all the work."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from engine.kernels.gpu.launch import await_inputs, card_of, ceil_div, ceil_power_of_2


class Blocking(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


_SIXTEEN_ROWS = Blocking(rows=16, outputs=64, inputs=128, warps=4, stages=6)
_THIRTY_TWO_ROWS = _SIXTEEN_ROWS._replace(rows=32)
_FLOAT32 = Blocking(rows=32, outputs=64, inputs=32, warps=4, stages=2)


def linear(x: Tensor, weight: Tensor, exact: bool) -> Tensor:
    weight = weight.to(x.dtype)
    blocking = _blocking(x, weight)
    return functional.linear(x, weight) if blocking is None else _multiply(x, weight, blocking)


def _blocking(x: Tensor, weight: Tensor) -> Blocking | None:
    """None where cuBLAS is the better choice."""
    if x.dtype == torch.float32:
        # cuBLAS would round, if the process has allowed it to.
        return _FLOAT32 if torch.backends.cuda.matmul.fp32_precision == "tf32" else None
    rows, (outputs, inputs) = x.shape[0], weight.shape
    if rows == 1:
        block_inputs = min(max(ceil_power_of_2(inputs), 256), 2048)
        return Blocking(rows=1, outputs=4096 // block_inputs, inputs=block_inputs, warps=4, stages=1)
    card = card_of(x.device)
    blocking = _SIXTEEN_ROWS if rows <= 16 else _THIRTY_TWO_ROWS
    # A smaller weight gives too few programs, or too short ones, to draw the memory's full bandwidth.
    fills_card = 3 * ceil_div(outputs, blocking.outputs) >= card.multiprocessors and inputs >= 2048
    return blocking if card.is_large and rows <= blocking.rows and fills_card else None


def _multiply(x: Tensor, weight: Tensor, blocking: Blocking) -> Tensor:
    rows, (outputs, inputs) = x.shape[0], weight.shape
    out = x.new_empty((rows, outputs))
    _matmul_kernel[(ceil_div(outputs, blocking.outputs), ceil_div(rows, blocking.rows))](
        x.contiguous(),
        weight.contiguous(),
        out,
        rows,
        outputs,
        INPUTS=inputs,
        BLOCK_ROWS=blocking.rows,
        BLOCK_OUTPUTS=blocking.outputs,
        BLOCK_INPUTS=blocking.inputs,
        num_stages=blocking.stages,
        num_warps=blocking.warps,
        **card_of(x.device).options,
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
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    outputs = tl.program_id(0).to(tl.int64) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)[:, None]
    rows = tl.program_id(1).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    weight_rows = weight + tl.minimum(outputs, num_outputs - 1) * INPUTS
    # One row needs no tensor cores: its products are summed once, at the end.
    sums = tl.zeros([BLOCK_OUTPUTS, BLOCK_INPUTS if BLOCK_ROWS == 1 else BLOCK_ROWS], tl.float32)
    for start in range(0, INPUTS, BLOCK_INPUTS):
        inputs = start + tl.arange(0, BLOCK_INPUTS)[None, :]
        inside = (inputs < INPUTS) | (INPUTS % BLOCK_INPUTS == 0)
        w = tl.load(weight_rows + inputs, inside, 0.0, eviction_policy="evict_first")
        a = tl.load(x + rows[:, None] * INPUTS + inputs, inside & (rows < num_rows)[:, None], 0.0)
        if BLOCK_ROWS == 1:
            sums += w.to(tl.float32) * a.to(tl.float32)
        else:
            sums = tl.dot(w, tl.trans(a), sums, input_precision="ieee")
    if BLOCK_ROWS == 1:
        sums = tl.sum(sums, 1, keep_dims=True)
    is_real = (outputs < num_outputs) & (rows < num_rows)[None, :]
    tl.store(out + rows[None, :] * num_outputs + outputs, sums, is_real)
