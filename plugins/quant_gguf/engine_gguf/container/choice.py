"""Choosing one model among the files of a folder or a repository, by their names."""

import logging
import re

from engine.plugin import CheckpointError
from engine_gguf.container.files import Collection

logger = logging.getLogger(__name__)
_SPLIT_NAME = re.compile(r"(?P<stem>.*)-\d{5}(?P<rest>-of-(?P<count>\d{5})\.gguf)", re.IGNORECASE)
# Hidden files, draft models, vision projectors and importance matrices.
_NO_MODEL = re.compile(
    r"(^|/)(\.|(mtp|dflash|dspark|eagle3)[-/])|mmproj[^/]*$|(^|[/.])imatrix([_.-]\w+)?\.gguf$", re.IGNORECASE
)
# llama.cpp passes over names with these anywhere, but some models' own names have them.
_DOUBTFUL = re.compile(r"((mtp|dflash|dspark|eagle3)-|imatrix)[^/]*$")
_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")  # llama.cpp's
_MOST_LISTED = 40


def has_suffix(name: str) -> bool:
    return name.lower().endswith(".gguf")


def list_split_set(filename: str) -> list[str]:
    """All the files that belong with this one, in order."""
    if not (match := _SPLIT_NAME.fullmatch(filename)):
        return [filename]
    numbers = range(1, max(int(match["count"]), 1) + 1)
    return [f"{match['stem']}-{number:05}{match['rest']}" for number in numbers]


def list_models(names: list[str]) -> list[str]:
    """A split set goes by its first file, even a missing one, and gives way to a copy in one piece."""
    files = {name for name in names if has_suffix(name) and name.isprintable() and not _NO_MODEL.search(name)}
    wholes = {name: _SPLIT_NAME.sub(r"\g<stem>.gguf", name) for name in files}
    firsts = {name: _SPLIT_NAME.sub(r"\g<stem>-00001\g<rest>", name) for name in files}
    return sorted({wholes[name] if wholes[name] in files else firsts[name] for name in files})


def choose(collection: Collection, tag: str | None) -> str:
    if not (models := list_models(names := collection.list_names())):
        raise CheckpointError(f"{collection.name} has no GGUF model. Check the name.")
    if tag is not None:
        chosen = [tag] if tag in names else _tagged(models, tag)
    elif len(chosen := models) > 1:
        chosen = next(filter(None, (_tagged(models, default) for default in _DEFAULT_TAGS)), models)
    if len(chosen) != 1:
        problem = "several GGUF files" if chosen else "no GGUF file"
        listed = ", ".join(map(repr, (chosen or models)[:_MOST_LISTED]))
        raise CheckpointError(
            f"{collection.name} has {problem}{f' for {tag!r}' if tag else ''}. After a colon, give the "
            f"quantization or the whole name of one of {listed}.{collection.caveat}"
        )
    if tag is None and len(models) > 1:
        logger.warning(
            "%s has several GGUF files. Using %r; name another after a colon.", collection.name, *chosen
        )
    return chosen[0]


def _tagged(names: list[str], tag: str) -> list[str]:
    """F16 is not BF16, and Q6_K is not Q6_K_L. Only if nothing else fits is Q4_K_XL taken as UD-Q4_K_XL."""
    spellings = re.sub("^fp?(?=16|32)", "fp?", re.escape(tag.lower()))
    found = [name for name in names if re.search(rf"(^|[/._-]){spellings}($|[/.-])", name.lower())]
    found = [name for name in found if not _DOUBTFUL.search(name)] or found
    return [name for name in found if f"ud-{tag.lower()}" not in name.lower()] or found
