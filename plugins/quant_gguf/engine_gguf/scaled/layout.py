"""How these types lie in memory, on every device.

A weight is `value(code) * scale * factor + offset * offset_factor`. The columns of a *block* share a scale
and an offset. Those of a *span* share the two factors, which are small integers, or 1 where a span is a
block. Every tensor is row-major and unpadded.

- `codes`: int16 `[rows, columns * low_bits / 16]`, the low bits of each code, in *runs* of eight words. A run
  holds `8 / low_bits` groups of 16 columns. Word `i` has column `i` of group `g` at bit `g * low_bits`, and
  column `8 + i` eight bits higher. So a mask and a shift give a CPU the 16 bytes of a group, and a lane of a
  tensor core two neighbouring columns.
- `high_codes`, at 6 bits: the other two, in such runs. At 3 and 5 bits: int32 `[rows, columns / 32]`, with
  the last bit of column `16 * g + 8 * h + i` at bit `16 * (i % 2) + 8 * h + 4 * g + i // 2`. Shifted down by
  `d`, that word lines up with the `d`th 32 bits of a 4-bit run.
- `scales`: `[rows, blocks]`, or with offsets `[rows, blocks, 2]`.
- `factors`, if a span is not a block: int8 `[rows, spans]`, or with offsets `[rows, spans, 2]`. At 2 bits
  the two share a uint8 of `[rows, spans]`, in which the offset's is the high half.
"""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Scheme:
    bits: int
    """Codes of 8 bits are signed."""
    zero: int = 0
    """The code whose value is 0."""
    table: tuple[int, ...] = ()
    """If there is one, the value of each 4-bit code."""
    block: int = 32
    span: int = 32
    has_offsets: bool = False
    scale_type: Literal["float16", "e8m0", "e4m3"] = "float16"
    """The last two are uint8, and stand for half of their usual value, as the table's values are doubled."""

    @property
    def low_bits(self) -> int:
        return {3: 2, 5: 4, 6: 4}.get(self.bits, self.bits)

    @property
    def has_factors(self) -> bool:
        return self.span < self.block


@dataclass(frozen=True)
class Layout:
    scheme: Scheme
    rows: int
    columns: int


_NONLINEAR = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
_DOUBLED_FP4 = 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12
SCHEMES = {
    "Q4_0": Scheme(bits=4, zero=8),
    "Q4_1": Scheme(bits=4, has_offsets=True),
    "Q5_0": Scheme(bits=5, zero=16),
    "Q5_1": Scheme(bits=5, has_offsets=True),
    "Q8_0": Scheme(bits=8),
    "Q2_K": Scheme(bits=2, block=256, span=16, has_offsets=True),
    "Q3_K": Scheme(bits=3, zero=4, block=256, span=16),
    "Q4_K": Scheme(bits=4, block=256, has_offsets=True),
    "Q5_K": Scheme(bits=5, block=256, has_offsets=True),
    "Q6_K": Scheme(bits=6, zero=32, block=256, span=16),
    "IQ4_NL": Scheme(bits=4, table=_NONLINEAR),
    "IQ4_XS": Scheme(bits=4, table=_NONLINEAR, block=256),
    "MXFP4": Scheme(bits=4, table=_DOUBLED_FP4, scale_type="e8m0"),
    "NVFP4": Scheme(bits=4, table=_DOUBLED_FP4, block=16, span=16, scale_type="e4m3"),
    "TQ2_0": Scheme(bits=2, zero=1, block=256, span=256),
}
