"""The ranks among which a layer is cut."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


class Peers:
    """All of them must make the same calls, in the same order. As it stands here, a rank has none.

    Tensors are contiguous and on the compute device. The calls can be captured in graphs.
    """

    def sum(self, x: Tensor) -> Tensor:
        """Of all their `x`, in place."""
        return x

    def concatenate(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """All their `[rows, width]`, side by side."""
        return x

    def follow_first(self, x: Tensor) -> Tensor:
        """The first one's `x`, in place."""
        return x


ALONE = Peers()
