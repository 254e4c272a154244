"""How these types lie in memory, on every device.

A weight is `scale * (1 + 2 * factor) / divisor * (entry * sign + shift)`. The index of an *entry* picks four
or eight neighbouring weights from the type's grid, and a shift is an eighth up or down.

- `fields`: uint8 `[rows, blocks, block_bytes]`; ggml's blocks of 256 columns, less their scales. Bits count
  from the lowest of the first byte.
- `scales`: float16 `[rows, blocks]`.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

BLOCK = 256


class Field(NamedTuple):
    """Where a block has the items of one kind, which share its columns evenly. No width means none."""

    first_bit: int = 0
    width: int = 0
    columns: int = BLOCK
    """Of each item."""
    stride: int = 0
    """The bits from an item to the next."""
    gap: int = 0
    """The further bits after every fourth."""

    def first_bits(self, items: Any) -> Any:
        """Where each of an array or tensor of items starts."""
        return self.first_bit + items * self.stride + items // 4 * self.gap


_ABSENT = Field()


@dataclass(frozen=True, kw_only=True)
class Scheme:
    grid: str
    """The type that defines it."""
    block_bytes: int
    divisor: int = 1
    low_indices: Field
    high_indices: Field = _ABSENT
    signs: Field = _ABSENT
    """A bit for each of eight columns. If there are only seven, the last makes their parity even."""
    factors: Field = _ABSENT
    shifts: Field = _ABSENT

    @property
    def fields(self) -> tuple[Field, Field, Field, Field, Field]:
        return self.low_indices, self.high_indices, self.signs, self.factors, self.shifts


@dataclass(frozen=True)
class Layout:
    scheme: Scheme
    rows: int
    columns: int


def _dense(first_byte: int, width: int, columns: int) -> Field:
    return Field(8 * first_byte, width, columns, width)


SCHEMES = {
    "IQ1_S": Scheme(
        grid="IQ1_S",
        block_bytes=48,
        low_indices=_dense(0, 8, 8),
        high_indices=Field(8 * 32, 3, 8, stride=3, gap=4),
        factors=Field(8 * 32 + 12, 3, 32, stride=16),
        shifts=Field(8 * 32 + 15, 1, 32, stride=16),
    ),
    "IQ1_M": Scheme(
        grid="IQ1_S",
        block_bytes=56,
        low_indices=_dense(0, 8, 8),
        high_indices=Field(8 * 32, 3, 8, stride=4),
        factors=Field(8 * 48, 3, 16, stride=3, gap=4),
        shifts=Field(8 * 32 + 3, 1, 8, stride=4),
    ),
    "IQ2_XXS": Scheme(
        grid="IQ2_XXS",
        block_bytes=64,
        divisor=8,
        low_indices=Field(0, 8, 8, stride=8, gap=32),
        signs=Field(32, 7, 8, stride=7, gap=36),
        factors=Field(60, 4, 32, stride=64),
    ),
    "IQ2_XS": Scheme(
        grid="IQ2_XS",
        block_bytes=72,
        divisor=8,
        low_indices=Field(0, 8, 8, stride=16),
        high_indices=Field(8, 1, 8, stride=16),
        signs=Field(9, 7, 8, stride=16),
        factors=_dense(64, 4, 16),
    ),
    "IQ2_S": Scheme(
        grid="IQ2_S",
        block_bytes=80,
        divisor=8,
        low_indices=_dense(0, 8, 8),
        high_indices=_dense(64, 2, 8),
        signs=_dense(32, 8, 8),
        factors=_dense(72, 4, 16),
    ),
    "IQ3_XXS": Scheme(
        grid="IQ3_XXS",
        block_bytes=96,
        divisor=4,
        low_indices=_dense(0, 8, 4),
        signs=Field(8 * 64, 7, 8, stride=7, gap=4),
        factors=Field(8 * 64 + 28, 4, 32, stride=32),
    ),
    "IQ3_S": Scheme(
        grid="IQ3_S",
        block_bytes=108,
        low_indices=_dense(0, 8, 4),
        high_indices=_dense(64, 1, 4),
        signs=_dense(72, 8, 8),
        factors=_dense(104, 4, 32),
    ),
    # ggml keeps five trits in a byte. Eight in 13 bits take the same room, and are an index like the others.
    "TQ1_0": Scheme(grid="TQ1_0", block_bytes=52, low_indices=_dense(0, 8, 8), high_indices=_dense(32, 5, 8)),
}
