"""Float32 values as integers in the same order."""

import triton
import triton.language as tl


@triton.jit
def to_rank(value: tl.tensor) -> tl.tensor:
    """Numbers the float32 values consecutively, with both zeros at 0. A difference of two needs the int64."""
    bits = value.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64)


@triton.jit
def from_rank(rank: tl.tensor) -> tl.tensor:
    magnitude = tl.abs(rank).to(tl.int32).to(tl.float32, bitcast=True)
    return tl.where(rank < 0, -magnitude, magnitude)
