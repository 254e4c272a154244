"""The adapters that have been read, of which those last asked for stay in host memory."""

import itertools
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from os.path import lexists
from pathlib import Path
from weakref import WeakValueDictionary

from engine.plugin import RequestError
from engine.plugin.options import user_path
from engine_lora.messages import Filling, PackedAdapter
from engine_lora.packing import digest_of


@dataclass(eq=False)
class Source:
    """What an id and a path have come to mean. It lasts while a request, a slot or the memory has it."""

    key: tuple[int, Path]
    reference: str
    digest: bytes = b""
    last_asked: int = 0
    lasting_copy: PackedAdapter | None = None
    """Stands in for the file, of an adapter that must outlive it."""
    first_reading: threading.Lock = field(default_factory=threading.Lock)


@dataclass
class _InMemory:
    adapter: PackedAdapter | None
    """None if only the worker has it."""
    workers: set[Hashable] = field(default_factory=set)
    """Those that have it."""
    sources: set[Source] = field(default_factory=set)

    @property
    def last_asked(self) -> int:
        return max(source.last_asked for source in self.sources)


class Library:
    """An adapter is held here until it is first placed, and from then on by the worker. Thread-safe.

    With `keeps_copies` it also stays here, for other workers: its file may have changed by then.
    """

    def __init__(
        self, capacity: int, read: Callable[[str], PackedAdapter], keeps_copies: bool = False
    ) -> None:
        self._capacity, self._read, self._keeps_copies = capacity, read, keeps_copies
        self._lock, self._clock = threading.Lock(), itertools.count()
        self._sources: WeakValueDictionary[tuple[int, Path], Source] = WeakValueDictionary()
        self._in_memory: dict[bytes, _InMemory] = {}

    def knows(self, number: int, reference: str) -> bool:
        with self._lock:
            source = self._sources.get(_key(number, reference))
        return bool(source and source.digest)

    def open(self, number: int, reference: str, *, is_lasting: bool = False) -> Source:
        """Reads it, unless this id and path are known."""
        _, path = key = _key(number, reference)
        with self._lock:
            if (source := self._sources.get(key)) is None:
                # The working directory may change before it is read again.
                source = self._sources[key] = Source(key, str(path) if lexists(path) else reference)
        with source.first_reading:
            if adapter := None if source.digest else self._read(source.reference):
                source.digest, source.lasting_copy = digest_of(adapter), adapter if is_lasting else None
            # Only now, or requests that came during the reading would push it straight out.
            source.last_asked = next(self._clock)
            if adapter:
                self._keep(source, adapter)
        return source

    def fetch(self, source: Source, worker: Hashable) -> Filling:
        """Reads it again, if others have taken its place."""
        with self._lock:
            if kept := self._in_memory.get(source.digest):
                kept.sources.add(source)
        if not kept:
            kept = _InMemory(adapter := source.lasting_copy or self._read_again(source))
            self._keep(source, adapter)
        if self._keeps_copies:
            source.lasting_copy = kept.adapter
        return Filling(source.digest, None if worker in kept.workers else kept.adapter)

    def hand_over(self, digests: set[bytes], worker: Hashable) -> frozenset[bytes]:
        """Let go of those that the worker is being sent, and return all that it should keep."""
        with self._lock:
            for digest in digests & self._in_memory.keys():
                kept = self._in_memory[digest]
                kept.adapter = kept.adapter if self._keeps_copies else None
                kept.workers.add(worker)
            return frozenset(digest for digest, kept in self._in_memory.items() if worker in kept.workers)

    def forget(self, worker: Hashable) -> None:
        with self._lock:
            self._in_memory = {digest: kept for digest, kept in self._in_memory.items() if kept.adapter}
            for kept in self._in_memory.values():
                kept.workers.discard(worker)

    def _read_again(self, source: Source) -> PackedAdapter:
        if digest_of(adapter := self._read(source.reference)) == source.digest:
            return adapter
        with self._lock:
            self._sources.pop(source.key, None)
        raise RequestError(
            f"The adapter {source.reference!r:.200} has changed since it was first read. Send the request "
            "again for the new version, or raise max_cpu_loras to keep the old one in memory."
        )

    def _keep(self, source: Source, adapter: PackedAdapter) -> None:
        """One that was read again may be the one to go. Otherwise each would push out the next in turn."""
        with self._lock:
            self._in_memory.setdefault(source.digest, _InMemory(adapter)).sources.add(source)
            if len(self._in_memory) > self._capacity:
                del self._in_memory[min(self._in_memory, key=lambda each: self._in_memory[each].last_asked)]


def _key(number: int, reference: str) -> tuple[int, Path]:
    return number, user_path(reference).absolute()
