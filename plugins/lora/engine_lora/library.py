"""The adapters that have been read, of which the most recently used stay in host memory."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from engine.plugin import RequestError
from engine_lora.messages import PackedAdapter, Placement
from engine_lora.packing import digest_of


@dataclass(eq=False)
class Source:
    """What an id and a path have come to mean. It lasts while a request, a slot or the memory has it."""

    number: int
    reference: str
    digest: bytes = b""
    first_reading: threading.Lock = field(default_factory=threading.Lock)


class Library:
    """An adapter is held here until it is first placed, and from then on by the worker. Thread-safe."""

    def __init__(self, capacity: int, read: Callable[[str], PackedAdapter]) -> None:
        self._capacity, self._read = capacity, read
        self._lock = threading.Lock()
        self._sources: WeakValueDictionary[tuple[int, str], Source] = WeakValueDictionary()
        # Least recently used first. None stands for what the worker has.
        self._kept: OrderedDict[Source, PackedAdapter | None] = OrderedDict()

    def open(self, number: int, reference: str) -> Source:
        """Reads it, unless this id and path are known."""
        with self._lock:
            source = self._sources.setdefault((number, reference), Source(number, reference))
        with source.first_reading:
            if not source.digest:
                adapter = self._read(reference)
                source.digest = digest_of(adapter)
                self._keep(source, adapter)
        self.touch(source)
        return source

    def touch(self, source: Source) -> None:
        with self._lock:
            if source in self._kept:
                self._kept.move_to_end(source)

    def fetch(self, source: Source) -> Placement:
        """Reads it again, if others have taken its place."""
        with self._lock:
            if source in self._kept:
                self._kept.move_to_end(source)
                return Placement(source.digest, self._kept[source])
        if digest_of(adapter := self._read(source.reference)) != source.digest:
            with self._lock:
                self._sources.pop((source.number, source.reference), None)
            raise RequestError(
                f"The adapter {source.reference!r:.200} changed after this request was admitted. Save each "
                "version to a path of its own, or raise max_cpu_loras so that it stays in memory."
            )
        self._keep(source, adapter)
        return Placement(source.digest, adapter)

    def hand_over(self, digests: set[bytes]) -> frozenset[bytes]:
        """Let go of those that the worker is being sent, and return all that it should keep."""
        with self._lock:
            for source in [source for source in self._kept if source.digest in digests]:
                self._kept[source] = None
            return frozenset(source.digest for source, adapter in self._kept.items() if adapter is None)

    def forget_workers(self) -> None:
        with self._lock:
            for source in [source for source, adapter in self._kept.items() if adapter is None]:
                del self._kept[source]

    def _keep(self, source: Source, adapter: PackedAdapter) -> None:
        with self._lock:
            self._kept[source] = adapter
            while len(self._kept) > self._capacity:
                self._kept.popitem(last=False)
