"""The host's side: exactly sized regions, locked for as long as the system allows."""

from collections.abc import Mapping
from contextlib import suppress

from torch import Tensor

from engine.kernels.pages import allocate_pages
from engine.plugin import Setback, Weight, format_bytes
from engine_offload.locking import Locker, LockError
from engine_offload.parcels import parcel_bytes, parcel_of, unpack

# Steps and adapters lock memory too, so at the system's limit some is given back.
_SPARED_BYTES = 256 * 2**20


class HostMemory:
    def __init__(self, locker: Locker | None) -> None:
        self.setback: Setback | None = None
        self._locker = locker
        self._locked: dict[int, Tensor] = {}
        """By address."""

    def allocate(self, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
        region = allocate_pages(parcel_bytes(like))
        if self._locker and not self.setback:
            # Noted first, because Ctrl-C is apt to strike just as the long call returns.
            self._locked[region.untyped_storage().data_ptr()] = region
            try:
                self._locker.lock(region)
            except LockError as error:
                self._locked.popitem()
                self._give_up(error)
        return unpack(region, like)

    def is_locked(self, weight: Weight) -> bool:
        return parcel_of(weight.tensors).untyped_storage().data_ptr() in self._locked

    def map(self, weight: Weight) -> Weight:
        """A locked weight, for the device to read where it lies."""
        assert self._locker
        return weight.with_tensors(unpack(self._locker.map(parcel_of(weight.tensors)), weight.tensors))

    def close(self) -> None:
        while self._locked:
            self._unlock_last()

    def _give_up(self, error: LockError) -> None:
        locked_bytes, spared_bytes = sum(map(len, self._locked.values())), 0
        while self._locked and spared_bytes < _SPARED_BYTES:
            spared_bytes += self._unlock_last()
        past = f" past {format_bytes(locked_bytes)}" if locked_bytes else ""
        self.setback = Setback(
            "page_locking",
            f"host memory could not be locked{past} ({error}); weights reach the device several times slower",
        )

    def _unlock_last(self) -> int:
        assert self._locker
        _, region = self._locked.popitem()
        # Ctrl-C may have come before it was locked, or the device may have faulted.
        with suppress(LockError, RuntimeError):
            self._locker.unlock(region)
        return len(region)
