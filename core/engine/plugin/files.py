"""The files of a model or of an adapter, in a folder or on the Hugging Face hub."""

import json
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from os.path import isdir, isfile, islink
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors

from engine.errors import CheckpointError
from engine.plugin.checkpoint import TensorInfo
from engine.plugin.hub import (
    IF_PRIVATE,
    explain_failure,
    is_unknown_repository_or_revision,
    status_of,
    stream_range,
)
from engine.plugin.options import user_path
from engine.plugin.weight_files import SafetensorsFile, parse_safetensors_header, refuse_lfs_pointer

__all__ = ["CONFIG", "Files", "Folder", "HubRepository", "UnreachableError", "locate"]

logger = logging.getLogger(__name__)
CONFIG = "config.json"
_BUSY_STATUSES, _BUSY_SECONDS = (429, 500, 502, 503, 504), 1


class UnreachableError(CheckpointError):
    """A file is not cached, and whether the hub has it is not known."""


class Files(ABC):
    def __init__(self, name: str) -> None:
        self.name = name

    @abstractmethod
    def find(self, filename: str) -> Path | None:
        """A file on this machine, downloaded if need be, or None if the model has no such file."""

    @abstractmethod
    def list_names(self) -> list[str]:
        """Of the files at the top level."""

    def require(self, filename: str) -> Path:
        if (path := self.find(filename)) is None:
            raise CheckpointError(f"{self.name} has no {filename}. Download or export the model again.")
        return path

    def exists(self, filename: str) -> bool:
        return self.find(filename) is not None

    def list_safetensors(self, filename: str) -> list[TensorInfo]:
        return SafetensorsFile(self.require(filename)).list_tensors()

    def read_json(self, filename: str) -> dict[str, Any] | None:
        if (path := self.find(filename)) is None:
            return None
        try:
            # Given bytes, json recognizes byte order marks and UTF-16.
            content = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            refuse_lfs_pointer(path)
            raise CheckpointError(f"{path} is not readable JSON: {error}. Mend or replace it.") from error
        if not isinstance(content, dict):
            raise CheckpointError(f"{path} should hold a JSON object. Mend or replace it.")
        return content


class Folder(Files):
    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self.path = path

    def find(self, filename: str) -> Path | None:
        if isfile(path := self.path / filename):
            return path
        if islink(path):  # noqa: PTH114
            raise CheckpointError(
                f"{path} is a link to {path.readlink()}, which is missing. A snapshot of the hub's cache "
                "needs the folders above it: copy it with `cp -L`, or mount the whole cache."
            )
        return None

    def list_names(self) -> list[str]:
        return [path.name for path in self.path.iterdir()]


class HubRepository(Files):
    """Pinned to one commit, so that all files belong together, and cached ones need no request."""

    def __init__(
        self, name: str, revision: str | None, cache_dir: str | None, config_name: str = CONFIG
    ) -> None:
        super().__init__(name)
        self.revision, self.cache_dir, self._config_name = revision, cache_dir, config_name
        cached = self._cached(config_name)
        self._was_cached = isinstance(cached, str)
        # A branch may have moved on, also from a commit that had no config.
        if isinstance(cached, str) and (Path(cached).parent.name == revision or self.outage):
            config = Path(cached)
        elif (downloaded := self._download(config_name)) is not None:
            config = downloaded
        else:
            raise self._not_found()
        self.revision, self._snapshot = config.parent.name, Folder(config.parent)

    @cached_property
    def outage(self) -> str | None:
        """Why only the cache is used, if so. The client would keep trying for each file that it lacks."""
        if not self._was_cached:
            return None
        try:
            self._probe()
        except Exception as error:
            reason = explain_failure(error, cache_dir=self.cache_dir)
            if not isinstance(error, hub_errors.OfflineModeIsEnabled):
                logger.warning("Only cached files of %s are used, as %s", self.name, reason)
            return reason
        return None

    def find(self, filename: str) -> Path | None:
        if self._needs_request(filename):
            return self._download(filename)
        return self._snapshot.find(filename)

    def exists(self, filename: str) -> bool:
        if self._needs_request(filename):
            return self._download(filename, dry_run=True) is not None
        return super().exists(filename)

    def list_names(self) -> list[str]:
        if not self.outage:
            # Some mirrors list nothing.
            with suppress(Exception):
                names = hub.list_repo_files(self.name, revision=self.revision)
                return [name for name in names if "/" not in name]
        # If a shard is not cached, its tensors are missed.
        return self._snapshot.list_names()

    def list_safetensors(self, filename: str) -> list[TensorInfo]:
        if self._needs_request(filename):
            with self._asking_for(filename):
                if (tensors := parse_safetensors_header(partial(self._read_start, filename))) is None:
                    raise CheckpointError(
                        f"{filename} of {self.name} is damaged on the hub: it has no safetensors header. "
                        "Try another revision."
                    )
                return tensors
        return super().list_safetensors(filename)

    def _probe(self) -> None:
        """A hub that is only busy gets a second chance, since the cache may lack the weights."""
        ask = partial(hub.get_hf_file_metadata, self._url(self._config_name))
        try:
            ask()
        except hub_errors.HfHubHTTPError as error:
            if status_of(error) not in _BUSY_STATUSES:
                raise
            time.sleep(_BUSY_SECONDS)
            ask()

    def _needs_request(self, filename: str) -> bool:
        """The cache also records the files that a commit lacks."""
        if self._cached(filename) is not None:
            return False
        if self.outage:
            raise UnreachableError(f"{filename} of {self.name} is not in the cache, and {self.outage}")
        return True

    def _cached(self, filename: str) -> object:
        with self._asking_for(filename):
            return hub.try_to_load_from_cache(self.name, filename, self.cache_dir, self.revision)
        return None

    def _download(self, filename: str, dry_run: bool = False) -> Path | None:
        with self._asking_for(filename):
            found = hub.hf_hub_download(
                self.name, filename, revision=self.revision, cache_dir=self.cache_dir, dry_run=dry_run
            )
            return Path(found if isinstance(found, str) else found.local_path)
        return None

    def _read_start(self, filename: str, nbytes: int) -> bytes:
        """The client's reader of headers never retries, and holds a whole file if ranges are ignored."""
        start = bytearray()
        with stream_range(self._url(filename), 0, nbytes) as reply:
            for chunk in reply.chunks:
                start += chunk
                if len(start) > nbytes:
                    break
        return bytes(start)

    def _url(self, filename: str) -> str:
        return hub.hf_hub_url(self.name, filename, revision=self.revision)

    @contextmanager
    def _asking_for(self, filename: str) -> Iterator[None]:
        """If the repository has no such file, the block is left. Other failures are explained."""
        try:
            yield
        except CheckpointError:
            raise
        except hub_errors.HFValidationError as error:
            raise CheckpointError(
                f"{self.name!r} is not a folder, nor a name on the Hugging Face hub, which is owner/name "
                "with no subfolder or @revision. Check the name, or fetch the files with `hf download`."
            ) from error
        # The HTTP library's errors share no base, and it differs between the hub client's versions.
        except Exception as error:
            if is_unknown_repository_or_revision(error):
                raise self._not_found() from error
            # Mirrors answer 404 without the header that tells the client of a missing file.
            if status_of(error) != 404:
                is_unanswered = isinstance(error, hub_errors.LocalEntryNotFoundError)
                reason = explain_failure(error, cache_dir=self.cache_dir)
                raise (UnreachableError if is_unanswered else CheckpointError)(
                    f"{filename} of {self.name} is not in the cache, and {reason}"
                ) from error

    def _not_found(self) -> CheckpointError:
        at = f" at revision {self.revision!r}" if self.revision else ""
        return CheckpointError(
            f"{self.name!r} is not a folder, and no {self._config_name} was found for it{at} on the Hugging "
            f"Face hub. {IF_PRIVATE}."
        )


def locate(
    reference: str, revision: str | None, cache_dir: str | None, config_name: str = CONFIG
) -> Folder | HubRepository:
    path = user_path(reference)
    if isdir(path):
        return Folder(path)
    if isfile(path):
        raise CheckpointError(
            f"No installed plugin opens the file {path}. Give the folder that holds {config_name}."
        )
    if path.is_absolute() or reference.startswith("."):
        raise CheckpointError(f"There is no folder {path}. Check the path, or give a name on the hub.")
    return HubRepository(reference, revision, cache_dir and str(user_path(cache_dir)), config_name)
