"""The plain data that the front sends the worker. An adapter goes by the digest of its content."""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from engine.kernels.layout import Ints

Raw: TypeAlias = NDArray[np.uint8]
"""The bytes of values in the engine's dtype, which NumPy may lack."""


@dataclass(frozen=True)
class PackedAdapter:
    table: NDArray[np.int64]
    """One slot of `Bank.table`, with offsets into `values`."""
    values: Raw
    """DoRA's gains are still to be filled in, since they depend on the base weights."""
    magnitudes: dict[int, NDArray[np.float32]]
    replacements: dict[int, Raw]
    """Like the magnitudes, by entry."""


class Filling(NamedTuple):
    """What goes into a slot."""

    digest: bytes
    adapter: PackedAdapter | None
    """None if the worker has it."""


@dataclass(frozen=True)
class AdapterStep:
    slots: Ints
    """Each sequence's, or -1."""
    fillings: dict[int, Filling]
    """The slots to fill first."""
    kept: frozenset[bytes] | None
    """With any filling: the adapters that the worker should then go on holding in host memory."""
