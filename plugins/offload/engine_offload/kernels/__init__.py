"""The operations of the experts' cache. Its state is on the device, so the host need not wait for routing."""

import importlib
from collections.abc import Sequence
from typing import NamedTuple, Protocol, Self, cast

import torch
from torch import Tensor


class Listing(NamedTuple):
    """Of one stack, by expert, in int32."""

    rows: Tensor
    """In the stack on the host, or -1 for an expert that another stack has."""
    slots: Tensor
    """Where each was last put, which another may have taken since; or -1 if it was put nowhere."""
    first_key: int
    """A row's *key*, which is this plus its number, tells it from all other layers' rows."""


class Directory(NamedTuple):
    """Of a pool."""

    owners: Tensor  # int32 [slots]: keys, or -1
    last_uses: Tensor  # int64 [slots]: the number of the last call that needed each, or 0
    misses: Tensor  # int32 [1 + most misses, 2]: of the last call, their count, then each one's row and slot
    totals: Tensor  # int64 [3]: hits, misses, and those of the misses that were left out

    @classmethod
    def empty(cls, num_slots: int, most_misses: int, device: torch.device) -> Self:
        owners = torch.full((num_slots,), -1, dtype=torch.int32, device=device)
        last_uses = owners.new_zeros(num_slots, dtype=torch.int64)
        return cls(owners, last_uses, owners.new_zeros(1 + most_misses, 2), last_uses.new_zeros(3))

    def vacate(self, num_slots: int) -> None:
        self.owners[:num_slots].fill_(-1)
        self.last_uses[:num_slots].zero_()


class Leave(NamedTuple):
    """Which misses are not to be fetched, in int32."""

    quotas: Tensor
    """How many, by the number of misses: from none up to as many as the step can have."""
    rows: Tensor
    """Written for each expert: its row if it is left out, or else -1."""


class CacheKernels(Protocol):
    def admit(
        self, experts: Tensor, listing: Listing, directory: Directory, leave: Leave | None = None
    ) -> None:
        """Find a slot for each of the routed experts, and list those that are not yet in theirs.

        In the experts' order, misses take the slots needed longest ago, the lowest first among equals.
        The last ones are those that are left out, and get none.
        """

    def copy_rows(self, destinations: Sequence[Tensor], sources: Sequence[Tensor], misses: Tensor) -> None:
        """For each of the misses, copy its row of every source matrix to its slot in the destination."""


def load_kernels(kernel_set: str) -> CacheKernels:
    """Triton's read the sources from the device, so on a GPU those must be locked."""
    return cast(
        CacheKernels, importlib.import_module(f"{__name__}.{'gpu' if kernel_set == 'triton' else 'plain'}")
    )
