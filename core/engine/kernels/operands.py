"""What kernels are told about rotary embeddings and about experts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["HeadNorms", "Rotation", "Routing", "SortedRouting"]


@dataclass(frozen=True, slots=True)
class Rotation:
    """With `n` frequencies, features `i` and `i + n` of a head turn by `position * frequencies[i]`.

    That product is in float32. Turned features are scaled by `amplitude`; those past `2n` stay as they are.
    """

    frequencies: Tensor  # float32
    amplitude: float = 1.0
    long_frequencies: Tensor | None = None
    """Used instead for every token of a sequence whose length is more than `long_after`."""
    long_after: int = 0


@dataclass(frozen=True, slots=True)
class HeadNorms:
    """The float32 `[head size]` weights of RMS norms over each head. Heads without one stay as they are."""

    queries: Tensor
    keys: Tensor | None
    values: Tensor | None
    eps: float


@dataclass(frozen=True)
class Routing:
    """The experts that each token goes to. *Pair* `t * top_k + i` is token `t` with its `i`th expert.

    Only `Kernels.route` makes one, because a kernel set may extend it with an index of its own.
    """

    experts: Tensor  # int32 [tokens, top_k], most likely first; -1 in padding rows
    shares: Tensor  # float32 [tokens, top_k]; 0 in padding rows
    num_experts: int


@dataclass(frozen=True)
class SortedRouting(Routing):
    """The pairs of expert `e`, from -1 up, are `order[bounds[e + 1] : bounds[e + 2]]`."""

    order: Tensor  # int32 [pairs]
    bounds: Tensor  # int32 [experts + 2]
