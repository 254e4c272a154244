"""Dense linear layers: cuBLAS, except for the few rows at which reading the weight is all the work."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from engine.kernels.gpu.launch import card_of, ceil_div


class Blocking(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    prefetch: int = 0
    trigger: int = 0
    evict: str = "evict_first"
    lines: bool = False


def store_weight(weight: Tensor) -> Tensor:
    return weight.contiguous()


def linear(x: Tensor, weight: Tensor, exact: bool) -> Tensor:
    weight = weight.to(x.dtype)
    blocking = _blocking(x, weight)
    return functional.linear(x, weight) if blocking is None else multiply(x, weight, blocking)


def _blocking(x: Tensor, weight: Tensor) -> Blocking | None:
    if x.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        # The process has told cuBLAS to round float32.
        return Blocking(32, 64, 32, 4, 2)
    return None


def multiply(x: Tensor, weight: Tensor, blocking: Blocking) -> Tensor:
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
        PREFETCH=min(blocking.prefetch, inputs),
        TRIGGER=blocking.trigger,
        EVICT=blocking.evict,
        LINES=blocking.lines,
        THREADS=32 * blocking.warps,
        STAGES=blocking.stages,
        num_warps=blocking.warps,
        **card_of(x.device).overlap,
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
    PREFETCH: tl.constexpr,
    TRIGGER: tl.constexpr,
    EVICT: tl.constexpr,
    LINES: tl.constexpr,
    THREADS: tl.constexpr,
    STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    first_output = tl.program_id(0).to(tl.int64) * BLOCK_OUTPUTS
    outputs = first_output + tl.arange(0, BLOCK_OUTPUTS)[:, None]
    rows = tl.program_id(1).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    weight_rows = weight + tl.minimum(outputs, num_outputs - 1) * INPUTS
    if OVERLAP:
        if TRIGGER == 2:
            gdc_launch_dependents()
        if PREFETCH > 0:
            if LINES:
                lines = weight_rows + tl.arange(0, PREFETCH // 64)[None, :] * 64
                tl.inline_asm_elementwise(
                    "prefetch.global.L2 [$1]; // $0", "=r,l", [lines], tl.int32, is_pure=False, pack=1
                )
            else:
                lanes = tl.arange(0, THREADS)
                sizes = tl.where(
                    (lanes < BLOCK_OUTPUTS) & (first_output + lanes < num_outputs), PREFETCH * 2, 0
                )
                tl.inline_asm_elementwise(
                    "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; } // $0",
                    "=r,l,r",
                    [weight + (first_output + lanes) * INPUTS, sizes],
                    tl.int32,
                    is_pure=False,
                    pack=1,
                )
        gdc_wait()
        if TRIGGER == 0:
            gdc_launch_dependents()

    sums = tl.zeros([BLOCK_OUTPUTS, BLOCK_INPUTS if BLOCK_ROWS == 1 else BLOCK_ROWS], tl.float32)
    for start in tl.range(0, INPUTS, BLOCK_INPUTS, num_stages=STAGES):
        inputs = start + tl.arange(0, BLOCK_INPUTS)[None, :]
        inside = (inputs < INPUTS) | (INPUTS % BLOCK_INPUTS == 0)
        w = tl.load(weight_rows + inputs, inside, 0.0, eviction_policy=EVICT)
        a = tl.load(x + rows[:, None] * INPUTS + inputs, inside & (rows < num_rows)[:, None], 0.0)
        if BLOCK_ROWS == 1:
            sums += w.to(tl.float32) * a.to(tl.float32)
        else:
            sums = tl.dot(w, tl.trans(a), sums, input_precision="ieee")
    if OVERLAP and TRIGGER == 1:
        gdc_launch_dependents()
    if BLOCK_ROWS == 1:
        sums = tl.sum(sums, 1, keep_dims=True)
    is_real = (outputs < num_outputs) & (rows < num_rows)[None, :]
    tl.store(out + rows[None, :] * num_outputs + outputs, sums, is_real)
