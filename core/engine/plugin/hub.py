"""What every reader of the Hugging Face hub needs: part of a file, and what a failure means."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_stream_backoff,
)

from engine.errors import first_line

__all__ = ["RangeReply", "explain_failure", "is_unknown_repository_or_revision", "stream_range"]

IF_PRIVATE = "Check the name; if it is private, run `hf auth login`"
_PARTIAL_CONTENT = 206
_UNWRITABLE = errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOTDIR


@dataclass(frozen=True, kw_only=True)
class RangeReply:
    chunks: Iterator[bytes]
    is_whole_file: bool
    """Some servers ignore the range, and send everything from the first byte."""


@contextmanager
def stream_range(url: str, start: int, nbytes: int) -> Iterator[RangeReply]:
    """Use it in a `with`, which drops the connection. It has the client's token, timeout and retries."""
    headers = build_hf_headers() | {"Range": f"bytes={start}-{start + nbytes - 1}"}
    with http_stream_backoff("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as reply:
        hf_raise_for_status(reply)
        yield RangeReply(chunks=reply.iter_bytes(), is_whole_file=reply.status_code != _PARTIAL_CONTENT)


def explain_failure(error: BaseException, *, cache_dir: str | Path | None = None) -> str:
    """Of any call of the hub's client: a clause with the cause, and a sentence with the fix."""
    error, status = _cause_of(error), status_of(error)
    if isinstance(error, hub_errors.OfflineModeIsEnabled):
        return "offline mode is on. Unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE to download."
    if isinstance(error, hub_errors.GatedRepoError):
        return "the repository is gated. Ask for access on its hub page, then run `hf auth login`."
    if status == 404 and not is_unknown_repository_or_revision(error):
        return "the hub does not have it (status 404). Check the name, the revision and any HF_ENDPOINT."
    if status in (401, 403, 404):
        return f"the hub refuses access ({_quote(error)}). {IF_PRIVATE}, and check any HF_TOKEN."
    if status == 429:
        return "the hub is limiting requests from here. Try again later; `hf auth login` may allow more."
    if status and status < 500 and status != 408:
        return f"the hub refuses the request ({_quote(error)}). See the repository's page, and any proxy."
    if status:
        return f"the hub answered with status {status}. Try again later."
    if isinstance(error, OSError) and error.errno in _UNWRITABLE:
        cache = cache_dir or constants.HF_HUB_CACHE
        return f"{cache} cannot be written ({error}). Make room, or choose another with download_dir."
    return f"fetching failed ({first_line(error)}). Check the connection, any proxy, and the disk."


def is_unknown_repository_or_revision(error: BaseException) -> bool:
    """To those who may not read it, a private repository is unknown too."""
    cause, missing = _cause_of(error), hub_errors.RepositoryNotFoundError | hub_errors.RevisionNotFoundError
    return isinstance(cause, missing) and not isinstance(cause, hub_errors.GatedRepoError)


def status_of(error: BaseException) -> int | None:
    cause = _cause_of(error)
    return cause.response.status_code if isinstance(cause, hub_errors.HfHubHTTPError) else None


def _quote(error: BaseException) -> str:
    return getattr(error, "server_message", None) or f"status {status_of(error)}"


def _cause_of(error: BaseException) -> BaseException:
    """When a request fails, the client looks in its cache, and reports that the file is not there."""
    return (error.__cause__ if isinstance(error, hub_errors.LocalEntryNotFoundError) else None) or error
