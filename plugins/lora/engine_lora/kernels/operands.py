"""What the kernels are told about adapters and about rows."""

from typing import NamedTuple

from torch import Tensor

from engine.kernels import Routing

RANK, DOWN, UP, BIAS, GAIN, FIELDS = range(6)
MOST_TILE_ROWS = 64


class Bank(NamedTuple):
    """The slots, as one site sees them. Each adapter lies packed at its own ranks.

    An entry of the table is a module's rank, then where in its slot's values these start: `down` as
    `[rank, inputs]`, `up` as `[rank, outputs]`, a bias and a gain. The last two may be -1, and a module with
    rank 0 has none. Each start is a multiple of 64.
    """

    values: Tensor  # [slots, values], in the engine's dtype
    table: Tensor  # int64 [slots, entries, FIELDS]
    first_entry: int
    """Segment `s` of expert `e` has the entry `first_entry + e * len(widths) + s`."""
    inputs: int
    widths: tuple[int, ...]
    max_rank: int


class Rows(NamedTuple):
    """All tensors are int32. Tiles are there if the host could make them, before the step began."""

    slots: Tensor  # [tokens]; -1 for a token without an adapter
    tile_slots: Tensor | None = None  # [tiles]; -1 for an empty tile
    tiles: Tensor | None = None  # [tiles, tile rows]: rows of one slot, then -1
    routing: Routing | None = None

    @property
    def num_rows(self) -> int:
        return len(self.slots) if self.routing is None else self.routing.experts.numel()
