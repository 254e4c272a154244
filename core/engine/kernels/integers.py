"""The one layout of grouped integers, `weight = (code - zero) * scale`, that all devices read.

Rows are independent, so weights join by concatenation. A row of `codes` is a *plane* of 16-bit words, or at
3 bits two: one of each code's low two bits, then one of its high bit. Eight words are a *run*, and column
`8 * j + i` of a run is field `j` of its word `i`, counted from the lowest bits. So one shift gives a CPU
eight neighbouring columns, and one mask gives a GPU thread the two that a tensor core expects of it.

- `codes`: int16 `[rows, stored_columns * bits / 16]`.
- `scales`: `[rows, num_groups]`, in the checkpoint's dtype: float16, bfloat16 or float32.
- `zeros`: uint8 `[rows, num_groups]`.
- `order`, if reordered: int32 `[stored_columns]`, each one's input feature, or -1 for padding.
- `groups`, if ragged: int32 `[stored_columns / 8]`, the group of each eight stored columns.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["WORD_BITS", "IntLayout", "Tensors", "pad_columns"]

Tensors: TypeAlias = Mapping[str, "Tensor"]

RUN_WORDS = 8
WORD_BITS = 16
PLANES = {2: (2,), 3: (2, 1), 4: (4,), 8: (8,)}
"""For each number of bits, the widths of the fields in its planes."""


@dataclass(frozen=True, kw_only=True)
class IntLayout:
    bits: int
    rows: int
    columns: int
    """Input features."""
    stored_columns: int
    """With padding, which makes whole runs and a multiple of 32. Its weights are finite, but not zero."""
    group_size: int | None
    """A multiple of 8; the last group may be shorter. None if the groups are ragged, and so reordered."""
    num_groups: int
    """Enough for the padding too."""
    is_reordered: bool


def pad_columns(columns: int, bits: int) -> int:
    multiple = max(32, RUN_WORDS * WORD_BITS // PLANES[bits][-1])
    return -(-columns // multiple) * multiple
