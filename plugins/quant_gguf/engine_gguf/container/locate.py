"""Which file `model` means, if it is ours. This runs for every model, so it needs no `gguf` package."""

import logging
import re
from contextlib import suppress
from os.path import isdir, isfile  # unlike Path's own methods, these accept any text
from pathlib import Path
from typing import NamedTuple

from engine.plugin import CheckpointError, CoreOptions
from engine.plugin.options import user_path
from engine_gguf.container.files import MAGIC, Collection, Folder
from engine_gguf.declarations import GGUF

logger = logging.getLogger(__name__)
SPLIT_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})(?P<rest>-of-(?P<count>\d{5})\.gguf)", re.IGNORECASE)
_HUB_NAME = re.compile(
    r"(?P<repository>\w[\w.-]*/[\w.-]+)(?:/(?P<path>.+\.gguf)|:(?P<tag>.+))?", re.IGNORECASE
)
_OTHER_WEIGHTS = re.compile(r"(?!adapter_)[^/]*\.safetensors|pytorch_model[^/]*\.bin", re.IGNORECASE)
_NO_MODEL = re.compile(r"(^|/)\.|mmproj[^/]*$|(^|[/.])imatrix([_.-]\w+)?\.gguf$", re.IGNORECASE)
_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")  # llama.cpp's


class Location(NamedTuple):
    collection: Collection
    filename: str


def locate(options: CoreOptions) -> Location | None:
    reference, path = options.model, user_path(options.model)
    if options.load_format not in ("auto", "dummy", GGUF.name):
        if _has_suffix(reference):
            raise CheckpointError(f"{path} is not in load_format {options.load_format!r}. Leave that unset.")
        return None
    is_asked = options.load_format == GGUF.name
    if isfile(path):
        is_ours = is_asked or _has_suffix(reference) or _has_magic(path)
        return Location(Folder(path.parent), path.name) if is_ours else None
    if isdir(path):
        return _choose(Folder(path), None, is_asked)
    folder, _, tag = reference.rpartition(":")
    if folder and isdir(user_path(folder)):
        return _choose(Folder(user_path(folder)), tag, is_asked=True)
    if (match := _HUB_NAME.fullmatch(reference)) and not (_has_suffix(reference) and isdir(path.parent)):
        return _locate_on_hub(match["repository"], match["path"] or match["tag"], options)
    if is_asked or _has_suffix(reference):
        raise CheckpointError(f"There is no file {path}. Check the path, or give owner/repository:Q4_K_M.")
    return None


def _locate_on_hub(name: str, tag: str | None, options: CoreOptions) -> Location | None:
    is_asked = bool(tag) or options.load_format == GGUF.name
    # Any other model is spared a request.
    if not (is_asked or GGUF.goes_by(options.quantization) or GGUF.name in name.lower()):
        return None
    from engine_gguf.container.hub import Repository

    cache_dir = user_path(options.download_dir) if options.download_dir else None
    try:
        repository = Repository(name, options.revision, cache_dir)
    except CheckpointError:
        # A mirror that lists nothing may still serve a Hugging Face checkpoint of this name.
        if is_asked:
            raise
        return None
    return _choose(repository, tag, is_asked)


def _choose(collection: Collection, tag: str | None, is_asked: bool) -> Location | None:
    names = sorted(collection.list_names())
    models = [name for name in names if _has_suffix(name) and not _NO_MODEL.search(name)]
    if not is_asked and (not models or any(map(_OTHER_WEIGHTS.fullmatch, names))):
        return None
    # A split set goes by its first file, also if that is the one that is missing.
    models = sorted({SPLIT_NAME.sub(r"\g<stem>-00001\g<rest>", name) for name in models})
    if not models:
        raise CheckpointError(f"{collection.name} has no GGUF model. Check the name.")
    if tag is not None:
        chosen = [tag] if tag in names else _tagged(models, tag)
    elif len(chosen := models) > 1:
        chosen = next(filter(None, (_tagged(models, default) for default in _DEFAULT_TAGS)), models)
    if len(chosen) != 1:
        problem = "several GGUF files" if chosen else "no GGUF file"
        raise CheckpointError(
            f"{collection.name} has {problem}{f' for {tag!r}' if tag else ''}. After a colon, give the "
            f"quantization or the whole name of one of {', '.join(map(repr, (chosen or models)[:40]))}."
            + collection.caveat
        )
    if tag is None and len(models) > 1:
        logger.warning(
            "%s has several GGUF files. Using %r; name another after a colon.", collection.name, *chosen
        )
    return Location(collection, chosen[0])


def _tagged(names: list[str], tag: str) -> list[str]:
    """F16 is not BF16, and Q6_K is not Q6_K_L. Only if nothing else fits is Q4_K_XL taken as UD-Q4_K_XL."""
    delimited = re.compile(rf"(^|[/._-]){re.escape(tag)}($|[/.-])", re.IGNORECASE)
    found = [name for name in names if delimited.search(name)]
    return [name for name in found if f"ud-{tag.lower()}" not in name.lower()] or found


def _has_suffix(name: str) -> bool:
    return name.lower().endswith(".gguf")


def _has_magic(path: Path) -> bool:
    """Ollama keeps its files under their hashes."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC
    return False
