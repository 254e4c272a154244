"""Files whose bytes can be read from any place, and folders of them."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from engine.plugin import CheckpointError

MAGIC = b"GGUF"


class File(ABC):
    name: str
    size: int

    @abstractmethod
    def read_into(self, buffer: memoryview, offset: int) -> None:
        """Fills all of the buffer."""

    def fetch(self) -> None:  # noqa: B027
        """Bring the whole file to this machine."""


class Collection(ABC):
    """A folder or a repository. Its files go by relative paths, with forward slashes."""

    name: str
    commit: str | None = None
    caveat = ""
    """A sentence for errors, if the listing may be incomplete."""

    @abstractmethod
    def list_names(self) -> list[str]: ...

    @abstractmethod
    def find(self, filename: str) -> File | None: ...


class LocalFile(File):
    def __init__(self, path: Path) -> None:
        self.name, self._path = str(path), path.absolute()
        with self._explained():
            self.size = path.stat().st_size

    def read_into(self, buffer: memoryview, offset: int) -> None:
        # Mapped pages would count as our memory, and would kill the process if the file shrank.
        with self._explained(), self._path.open("rb") as file:
            file.seek(offset)
            if file.readinto(buffer) < len(buffer):
                raise CheckpointError(f"{self.name} shrank while it was read. Let whatever writes it finish.")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CheckpointError(
                f"{self.name} cannot be read: {error.strerror}. Check the path and its permissions."
            ) from error


class Folder(Collection):
    def __init__(self, path: Path) -> None:
        self.name, self._path = str(path), path

    def list_names(self) -> list[str]:
        """Publishers give each split set a folder of its own, so this looks one level down."""
        paths = (*self._path.glob("*"), *self._path.glob("[!.]*/*"))
        return [path.relative_to(self._path).as_posix() for path in paths if os.path.isfile(path)]

    def find(self, filename: str) -> File | None:
        return LocalFile(self._path / filename) if (self._path / filename).is_file() else None
