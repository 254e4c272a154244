"""Loads a tokenizer through transformers."""

import codecs
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from engine.errors import CheckpointError, first_line
from engine.plugin.options import user_path
from engine.plugin.weight_files import refuse_lfs_pointer

_WAY_OUT = "Name another with tokenizer=, or pass skip_tokenizer_init=True and use token ids."
_TEXT_SUFFIXES = (".json", ".jinja", ".txt")


def load_tokenizer(
    reference: str,
    *,
    trust_remote_code: bool,
    cache_dir: str | None,
    revision: str | None = None,
    config: PreTrainedConfig | None = None,
    only_cached: bool = False,
) -> PreTrainedTokenizerBase:
    # This import takes seconds, which workers and refusals need not spend.
    from transformers import AutoTokenizer

    try:
        with _without_byte_order_marks(reference) as source:
            tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
                source,
                config=config,
                revision=revision,
                cache_dir=cache_dir and user_path(cache_dir),
                local_files_only=only_cached,
                trust_remote_code=trust_remote_code,
            )
    except Exception as error:
        refuse_lfs_pointer(user_path(reference) / "tokenizer.json")
        cause = first_line(error).rstrip(".: ")
        raise CheckpointError(f"No tokenizer loads from {reference}: {cause}. {_WAY_OUT}") from error
    # Without its files, transformers may build a tokenizer that holds special tokens only.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise CheckpointError(f"{reference} has no tokenizer files. {_WAY_OUT}")
    return tokenizer


@contextmanager
def _without_byte_order_marks(reference: str) -> Iterator[str]:
    """The reference, or a mended view of its folder: Windows editors add marks that transformers rejects."""
    folder = user_path(reference)
    if not folder.is_dir():
        yield reference
    elif not any(map(_is_marked, folder.iterdir())):
        yield str(folder)
    else:
        with tempfile.TemporaryDirectory() as view:
            for path in folder.iterdir():
                if _is_marked(path):
                    Path(view, path.name).write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))
                else:
                    Path(view, path.name).symlink_to(path.absolute())
            yield view


def _is_marked(path: Path) -> bool:
    if path.suffix not in _TEXT_SUFFIXES or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8
