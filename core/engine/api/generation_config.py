"""What a model's publisher says about generating: its end-of-sequence tokens and sampling defaults."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from engine.api.sampling_params import SamplingParams
from engine.errors import CheckpointError, OptionError, RequestError
from engine.loading.files import Folder
from engine.plugin import Checkpoint

_FILENAME = "generation_config.json"
_PARAMETERS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "max_new_tokens": "max_tokens",
}


def find_eos_ids(
    checkpoint: Checkpoint, tokenizer: PreTrainedTokenizerBase | None, vocab_size: int
) -> frozenset[int]:
    """Publishers spread these over three files, and an instruct model needs them all."""
    sources = [
        (checkpoint.read_json(_FILENAME) or {}).get("eos_token_id"),
        getattr(checkpoint.config, "eos_token_id", None),
        getattr(tokenizer, "eos_token_id", None),
    ]
    ids = [id_ for source in sources for id_ in (source if isinstance(source, list | tuple) else [source])]
    return frozenset(id_ for id_ in ids if isinstance(id_, int) and 0 <= id_ < vocab_size)


def read_defaults(checkpoint: Checkpoint, source: str) -> SamplingParams:
    entries: Mapping[str, Any] | None
    if source == "vllm":
        entries = {}
    elif source == "auto":
        entries = checkpoint.read_json(_FILENAME) or {}
    elif (entries := Folder(Path(source).expanduser()).read_json(_FILENAME)) is None:
        raise OptionError(
            f"generation_config should be 'auto', 'vllm' or a folder with a {_FILENAME}: {source!r}."
        )
    values = {
        ours: entries[theirs] for theirs, ours in _PARAMETERS.items() if entries.get(theirs) is not None
    }
    try:
        return SamplingParams(**values)
    except RequestError as error:
        raise CheckpointError(f"In {_FILENAME}, {error} Mend it, or pass generation_config='vllm'.") from None
