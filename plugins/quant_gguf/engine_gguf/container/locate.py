"""Which file `model` means, if it is ours. This runs for every model, so it needs no `gguf` package."""

import re
from contextlib import suppress
from os.path import isdir, isfile
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from engine.plugin import CheckpointError, CoreOptions
from engine.plugin.options import user_path
from engine_gguf.container.choice import choose, has_suffix, list_models
from engine_gguf.container.files import MAGIC, Collection, Folder
from engine_gguf.declarations import GGUF

_HUB_NAME = re.compile(
    r"(?:(?:https://)?(?:hf|huggingface)\.co/)?(?P<repository>\w[\w.-]*/[\w.-]+)"
    r"(?:/(?:(?:blob|resolve)/(?P<revision>[^/]+)/)?(?P<path>.+\.gguf)(?:\?download=true)?|:(?P<tag>.+))?",
    re.IGNORECASE,
)
_OTHER_WEIGHTS = re.compile(r"(?!adapter_)[^/]*\.safetensors|pytorch_model[^/]*\.bin", re.IGNORECASE)
_OTHER_ADAPTER = re.compile(r"adapter_config\.json")
_BYTE_PIECE = re.compile(r"\.gguf(\.part\d+of\d+|-split-[a-z])$", re.IGNORECASE)


class Location(NamedTuple):
    collection: Collection
    filename: str


def locate(options: CoreOptions, rivals: re.Pattern[str] = _OTHER_WEIGHTS) -> Location | None:
    """A folder or a repository with a file among the `rivals` is not ours, unless the options say so."""
    reference, path = options.model, user_path(options.model)
    if _BYTE_PIECE.search(reference):
        raise CheckpointError(
            f"{path} is one piece of a file. Join the pieces with `cat`, and give the result."
        )
    if options.load_format not in ("auto", "dummy", GGUF.name):
        if has_suffix(reference):
            raise CheckpointError(f"{path} is not in load_format {options.load_format!r}. Leave that unset.")
        return None
    must_be_ours = options.load_format == GGUF.name or has_suffix(reference)
    if isfile(path):
        return Location(Folder(path.parent), path.name) if must_be_ours or _has_magic(path) else None
    if isdir(path):
        return _locate_in(Folder(path), None, options, rivals)
    folder, _, tag = reference.rpartition(":")
    if folder and isdir(user_path(folder)):
        return _locate_in(Folder(user_path(folder)), tag, options, rivals)
    if (match := _HUB_NAME.fullmatch(reference)) and not (has_suffix(reference) and isdir(path.parent)):
        return _locate_on_hub(match, must_be_ours, options, rivals)
    if must_be_ours:
        raise CheckpointError(f"There is no file {path}. Check the path, or give owner/repository:Q4_K_M.")
    return None


def locate_adapter(reference: str, download_dir: str | None) -> Location | None:
    return locate(
        CoreOptions.model_validate({"model": reference, "download_dir": download_dir}), _OTHER_ADAPTER
    )


def _locate_on_hub(
    match: re.Match[str], must_be_ours: bool, options: CoreOptions, rivals: re.Pattern[str]
) -> Location | None:
    name, tag, revision = match["repository"], match["path"] or match["tag"], match["revision"]
    if revision:  # only a URL has one
        tag, revision = unquote(tag), unquote(revision)
    # Any other model is spared a request.
    if not (must_be_ours or tag or GGUF.goes_by(options.quantization) or GGUF.name in name.lower()):
        return None
    from engine_gguf.container.hub import Repository

    cache_dir = user_path(options.download_dir) if options.download_dir else None
    try:
        repository = Repository(name, options.revision or revision, cache_dir)
    except CheckpointError:
        # A mirror that lists nothing may still serve a Hugging Face checkpoint of this name.
        if must_be_ours or tag:
            raise
        return None
    return _locate_in(repository, tag, options, rivals)


def _locate_in(
    collection: Collection, tag: str | None, options: CoreOptions, rivals: re.Pattern[str]
) -> Location | None:
    if tag is None and options.load_format != GGUF.name:
        names = collection.list_names()
        gives_way = any(map(rivals.fullmatch, names)) and not GGUF.goes_by(options.quantization)
        if gives_way or not list_models(names):
            return None
    return Location(collection, choose(collection, tag))


def _has_magic(path: Path) -> bool:
    """Some tools keep their files under their hashes."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC
    return False
