"""The files of a model or of an adapter, in a folder or on the Hugging Face hub."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from os.path import isdir, isfile
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors

from engine.errors import CheckpointError, first_line
from engine.plugin.checkpoint import TensorInfo
from engine.plugin.options import user_path
from engine.plugin.weight_files import SafetensorsFile, describe_safetensor

CONFIG = "config.json"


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
            raise CheckpointError(f"{path} is not readable JSON: {error}. Mend or replace it.") from error
        if not isinstance(content, dict):
            raise CheckpointError(f"{path} should hold a JSON object. Mend or replace it.")
        return content


class Folder(Files):
    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self.path = path

    def find(self, filename: str) -> Path | None:
        return self.path / filename if isfile(self.path / filename) else None

    def list_names(self) -> list[str]:
        return [path.name for path in self.path.iterdir()]


class HubRepository(Files):
    def __init__(
        self, name: str, revision: str | None, cache_dir: str | None, config_name: str = CONFIG
    ) -> None:
        super().__init__(name)
        self.revision, self.cache_dir, self._config_name = revision, cache_dir, config_name
        if (config := self.find(config_name)) is None:
            raise self._not_found()
        # Pinned to one commit, all files belong together, and cached ones need no further request.
        self.revision, self._snapshot = config.parent.name, Folder(config.parent)

    def find(self, filename: str) -> Path | None:
        if self._cached(filename) is hub._CACHED_NO_EXIST:
            return None
        with self._explained():
            try:
                path = hub.hf_hub_download(
                    self.name, filename, revision=self.revision, cache_dir=self.cache_dir
                )
            except hub_errors.LocalEntryNotFoundError as error:
                # Mirrors answer 404 without the header that tells the client of a missing file.
                status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
                if status == 404:
                    return None
                outcome = f"answered with status {status}" if status else "cannot be reached"
                raise UnreachableError(
                    f"{filename} of {self.name} is not in the cache, and the hub {outcome}. "
                    "Check the name, the connection and HF_HUB_OFFLINE."
                ) from error
            except hub_errors.EntryNotFoundError:
                return None
        return Path(path)

    def list_names(self) -> list[str]:
        try:
            return [
                name for name in hub.list_repo_files(self.name, revision=self.revision) if "/" not in name
            ]
        except Exception:
            # Offline, or on a mirror that lists nothing. If a shard is not cached, its tensors are missed.
            return self._snapshot.list_names()

    def exists(self, filename: str) -> bool:
        if not self._needs_request(filename):
            return super().exists(filename)
        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(self.name, filename, revision=self.revision))
        except Exception:
            # `find` tells a missing file from a hub that is down, and remembers the former.
            return super().exists(filename)
        return True

    def list_safetensors(self, filename: str) -> list[TensorInfo]:
        if not self._needs_request(filename):
            return super().list_safetensors(filename)
        with self._explained():
            try:
                remote = hub.parse_safetensors_file_metadata(self.name, filename, revision=self.revision)
            except hub_errors.HfHubHTTPError as error:
                if error.response.status_code == 404:
                    return super().list_safetensors(filename)
                raise
        return [describe_safetensor(name, info.shape, info.dtype) for name, info in remote.tensors.items()]

    def _needs_request(self, filename: str) -> bool:
        return self._cached(filename) is None and not hub.is_offline_mode()

    def _cached(self, filename: str) -> object:
        with self._explained():
            return hub.try_to_load_from_cache(self.name, filename, self.cache_dir, self.revision)

    def _not_found(self) -> CheckpointError:
        at = f" at revision {self.revision!r}" if self.revision else ""
        return CheckpointError(
            f"{self.name!r} is not a folder, and no {self._config_name} was found for it{at} on the Hugging "
            "Face hub. Check the name; if it is private, run `hf auth login`."
        )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except hub_errors.GatedRepoError as error:
            raise CheckpointError(
                f"{self.name} is gated. Ask for access on its hub page, then run `hf auth login`."
            ) from error
        except hub_errors.HFValidationError as error:
            raise CheckpointError(
                f"{self.name!r} is not a folder, nor a name on the Hugging Face hub, which is owner/name "
                "with no subfolder or @revision. Check the name, or fetch the files with `hf download`."
            ) from error
        except (hub_errors.RepositoryNotFoundError, hub_errors.RevisionNotFoundError) as error:
            raise self._not_found() from error
        except Exception as error:
            # The HTTP library's errors share no base, and it differs between the hub client's versions.
            raise CheckpointError(
                f"Downloading {self.name} failed: {first_line(error)}. Check the connection and the disk."
            ) from error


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
