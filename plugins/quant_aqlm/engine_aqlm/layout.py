"""How AQLM weights lie in memory, on every device.

Each `group_size` neighbouring weights of a row are the sum of one entry from each codebook, times the row's
scale. Joined projections keep their own codebooks, so a matrix has *parts*, each a range of its rows.

- `codes`: `[rows, num_groups, num_codebooks]`; uint8, or past 8 bits int16, to be read as unsigned.
- `codebooks`: `[parts, num_codebooks, 2 ** code_bits, group_size]`; in the activations' dtype if that has 16
  bits, or else in the checkpoint's.
- `scales`: float32 `[rows]`.
"""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Scheme:
    num_codebooks: int
    """From 1 to 16."""
    code_bits: int
    """From 1 to 16. Every stored code is below `2 ** code_bits`."""
    group_size: int
    """4, 8, 16 or 32."""


@dataclass(frozen=True)
class Layout:
    scheme: Scheme
    part_ends: tuple[int, ...]
    """The row after each part."""
    columns: int

    @property
    def rows(self) -> int:
        return self.part_ends[-1]

    @property
    def num_groups(self) -> int:
        return self.columns // self.scheme.group_size
