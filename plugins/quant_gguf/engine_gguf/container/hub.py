"""A repository on the Hugging Face hub. Headers are read from afar, so a refusal costs no download."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os.path import getmtime, isfile
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.file_download import repo_folder_name

from engine.plugin import CheckpointError
from engine.plugin.hub import explain_failure, is_unknown_repository_or_revision, stream_range
from engine_gguf.container.choice import list_split_set
from engine_gguf.container.files import Collection, File, LocalFile

logger = logging.getLogger(__name__)
_LISTING_SECONDS = 30


class Repository(Collection):
    def __init__(self, name: str, revision: str | None, cache_dir: Path | None) -> None:
        self.name, self.revision, self.cache_dir = name, revision, cache_dir
        self._sizes: dict[str, int] = {}
        try:
            with self.explained(repr(name)):
                info = hub.HfApi().model_info(
                    name, revision=revision, files_metadata=True, timeout=_LISTING_SECONDS
                )
        except CheckpointError as error:
            # Offline, whatever is cached will do.
            self._snapshots = self._cached_snapshots()
            if not self.list_names():
                raise
            if not hub.is_offline_mode():
                logger.warning("Only cached files of %s are used. %s", name, error)
            self.caveat = " Only its cached files are known: check the connection and HF_HUB_OFFLINE."
        else:
            self.commit = info.sha
            self._snapshots = [self._cache / "snapshots" / str(info.sha)]
            self._sizes = {each.rfilename: each.size or 0 for each in info.siblings or ()}

    def list_names(self) -> list[str]:
        cached = (
            path.relative_to(snapshot).as_posix()
            for snapshot in self._snapshots
            for path in filter(isfile, snapshot.rglob("*"))
        )
        return list(self._sizes or set(cached))

    def find(self, filename: str) -> File | None:
        # All of a split set must be of one commit: the newest among those that have the most of it.
        names = list_split_set(filename)
        snapshot = max(self._snapshots, key=lambda each: sum(isfile(each / name) for name in names))
        if isfile(snapshot / filename):
            return LocalFile(snapshot / filename)
        return _RemoteFile(self, filename, self._sizes[filename]) if filename in self._sizes else None

    @contextmanager
    def explained(self, subject: str) -> Iterator[None]:
        try:
            yield
        # The HTTP library's errors share no base, and it differs between the hub client's versions.
        except Exception as error:
            if is_unknown_repository_or_revision(error) or isinstance(error, hub_errors.HFValidationError):
                at = f" at revision {self.revision!r}" if self.revision else ""
                raise CheckpointError(
                    f"{self.name!r} is not on this machine, nor a repository on the Hugging Face hub{at}. "
                    "Check the name; for a private model, run `hf auth login`."
                ) from error
            reason = explain_failure(error, cache_dir=self.cache_dir)
            raise CheckpointError(f"{subject} is not on this machine, and {reason}") from error

    @property
    def _cache(self) -> Path:
        folder = repo_folder_name(repo_id=self.name, repo_type="model")
        return Path(self.cache_dir or hub.constants.HF_HUB_CACHE, folder)

    def _cached_snapshots(self) -> list[Path]:
        """Without a revision, all of them, newest first: each has only the files fetched at its time."""
        snapshots = self._cache / "snapshots"
        if self.revision is None:
            return sorted(snapshots.glob("*"), key=getmtime, reverse=True)
        with suppress(OSError):
            return [snapshots / (self._cache / "refs" / self.revision).read_text().strip()]
        return [snapshots / self.revision]


class _RemoteFile(File):
    def __init__(self, repository: Repository, filename: str, size: int) -> None:
        self.name, self.size = f"{repository.name}/{filename}", size
        self._repository, self._filename = repository, filename
        self._local: LocalFile | None = None

    def read_into(self, buffer: memoryview, offset: int) -> None:
        if self._local is None and self._read_from_afar(buffer, offset):
            return
        self.fetch()
        assert self._local
        self._local.read_into(buffer, offset)

    def fetch(self) -> None:
        if self._local:
            return
        repository = self._repository
        with repository.explained(self.name):
            path = hub.hf_hub_download(
                repository.name, self._filename, revision=repository.revision, cache_dir=repository.cache_dir
            )
        # The header that was read belongs to the commit that was listed.
        if not isinstance(local := repository.find(self._filename), LocalFile):
            raise CheckpointError(f"{repository.name} changed while {path} was downloaded. Start again.")
        self._local = local

    def _read_from_afar(self, buffer: memoryview, offset: int) -> bool:
        """False if the server sends only whole files."""
        repository = self._repository
        url = hub.hf_hub_url(repository.name, self._filename, revision=repository.revision)
        with repository.explained(self.name), stream_range(url, offset, len(buffer)) as reply:
            if reply.is_whole_file:
                return False
            if len(data := b"".join(reply.chunks)) != len(buffer):
                raise OSError(f"it sent {len(data):,} of the {len(buffer):,} bytes that were asked for")
        buffer[:] = data
        return True
