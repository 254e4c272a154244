"""The inner loop of every matmul kernel: some rows of activations times some rows of a weight."""

from collections.abc import Callable
from typing import NamedTuple

import triton
import triton.language as tl

from engine.kernels.gpu.launch import IS_INTERPRETED, ceil_power_of_2
from engine.kernels.gpu.tile_decoder import decode_dense


class Blocking(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    weight_leads: bool = True
    """Tensor cores pad their left operand to 64 rows, and only that one can come from registers."""

    @property
    def options(self) -> dict[str, int]:
        return {
            "BLOCK_ROWS": self.rows,
            "BLOCK_OUTPUTS": self.outputs,
            "BLOCK_INPUTS": self.inputs,
            "WEIGHT_LEADS": self.weight_leads,
            "num_warps": self.warps,
            "num_stages": self.stages,
        }


FLOAT32_BLOCKING = Blocking(rows=32, outputs=64, inputs=32, warps=4, stages=2)
# For 16-bit types. Small programs let one's decoding overlap another's multiplying.
PACKED_BLOCKINGS = tuple(
    Blocking(rows, outputs=64, inputs=128, warps=4, stages=3) for rows in (16, 32, 64, 128)
)


def one_row_blocking(inputs: int) -> Blocking:
    block_inputs = min(max(ceil_power_of_2(inputs), 256), 2048)
    return Blocking(rows=1, outputs=4096 // block_inputs, inputs=block_inputs, warps=4, stages=1)


def blocking_for(rows: float, blockings: tuple[Blocking, ...]) -> Blocking:
    """The first that has this many rows, or else the last."""
    return next((blocking for blocking in blockings if blocking.rows >= rows), blockings[-1])


def launch_within_shared_memory(launch: Callable[..., object], *arguments: object, **options: object) -> None:
    """Whatever a decoder loads is staged several times over, which may be more than the card holds."""
    try:
        launch(*arguments, **options)
    except triton.OutOfResources:
        launch(*arguments, **options | {"num_stages": 1})


@triton.jit
def multiply_block(
    x: tl.tensor,
    rows: tl.tensor,
    is_live: tl.tensor,
    tensors: tl.tuple,
    slot: tl.tensor,
    outputs: tl.tensor,
    DECODE: tl.constexpr,
    constants: tl.tuple,
    INPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    WEIGHT_LEADS: tl.constexpr,
    split: tl.tensor = 0,
    SPLITS: tl.constexpr = 1,
) -> tl.tensor:
    """The float32 products, as `[outputs, rows]`, over one of `SPLITS` stretches of the inputs."""
    STEPS: tl.constexpr = (INPUTS + BLOCK_INPUTS - 1) // BLOCK_INPUTS
    ROWS: tl.constexpr = rows.shape[0]
    IS_PACKED: tl.constexpr = decode_dense != DECODE
    # One row needs no tensor cores: its products are summed once, at the end.
    sums = tl.zeros([outputs.shape[0], BLOCK_INPUTS if ROWS == 1 else ROWS], tl.float32)
    if not WEIGHT_LEADS:
        sums = tl.trans(sums)
    for step in range(split * STEPS // SPLITS, (split + 1) * STEPS // SPLITS):
        start = step * BLOCK_INPUTS
        inputs = start + tl.arange(0, BLOCK_INPUTS)[None, :]
        inside = (inputs < INPUTS) | (INPUTS % BLOCK_INPUTS == 0)
        w = DECODE(tensors, slot, outputs, start, BLOCK_INPUTS, *constants).to(x.dtype.element_ty)
        a = tl.load(x + rows[:, None] * INPUTS + inputs, inside & is_live[:, None], 0.0)
        if ROWS == 1:
            sums += w.to(tl.float32) * a.to(tl.float32)
        elif not WEIGHT_LEADS:
            sums = tl.dot(a, tl.trans(w), sums, input_precision="ieee")
        else:
            sums = tl.dot(w, tl.trans(a), sums, input_precision="ieee")
            if IS_PACKED:
                sums = _await_product(sums)
    if ROWS == 1:
        sums = tl.sum(sums, 1, keep_dims=True)
    return sums if WEIGHT_LEADS else tl.trans(sums)


@triton.jit
def _await_product(sums: tl.tensor) -> tl.tensor:
    """Using the sums makes the loop wait for them.

    Otherwise, on Hopper, the next tile is decoded into registers that tensor cores may still be reading:
    https://github.com/triton-lang/triton/issues/9433.
    """
    if not IS_INTERPRETED:
        sums = tl.inline_asm_elementwise("", "=r,0", [sums], tl.float32, is_pure=True, pack=1)
    return sums
