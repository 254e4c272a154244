"""A scheme as the integers from which both the Triton and the CUDA kernels are compiled."""

from typing import NamedTuple

from engine_gguf.scaled.layout import Scheme


class Constants(NamedTuple):
    bits: int
    low_bits: int
    zero: int
    block: int
    span: int
    has_offsets: bool
    scale_mantissa: int
    """10 for float16, 3 for e4m3 and 0 for e8m0."""
    low_table: int
    """The magnitudes of the values of codes 0 to 7, a byte for each. 0 without a table."""
    high_table: int
    """Those of codes 8 to 15."""
    is_low_negative: bool
    """The values of one half are negative, and those of the other positive."""


def constants_of(scheme: Scheme) -> Constants:
    low, high = scheme.table[:8], scheme.table[8:]
    return Constants(
        bits=scheme.bits,
        low_bits=scheme.low_bits,
        zero=scheme.zero,
        block=scheme.block,
        span=scheme.span,
        has_offsets=scheme.has_offsets,
        scale_mantissa={"float16": 10, "e4m3": 3, "e8m0": 0}[scheme.scale_type],
        low_table=int.from_bytes(bytes(map(abs, low)), "little"),
        high_table=int.from_bytes(bytes(map(abs, high)), "little"),
        is_low_negative=sum(low) < 0,
    )
