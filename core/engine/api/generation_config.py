"""What a model's publisher says about generating: tokens that end or never come, and sampling defaults."""

from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from engine.api.sampling_params import SamplingParams
from engine.errors import CheckpointError, OptionError, RequestError
from engine.plugin import Checkpoint, CoreOptions
from engine.plugin.files import Folder
from engine.plugin.options import user_path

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


def read_published(checkpoint: Checkpoint) -> Mapping[str, Any]:
    return checkpoint.read_json(_FILENAME) or {}


def find_eos_ids(
    published: Mapping[str, Any],
    config: PreTrainedConfig,
    tokenizer: PreTrainedTokenizerBase | None,
    vocab_size: int,
) -> frozenset[int]:
    """Publishers spread these over three files, and an instruct model needs them all."""
    sources = [
        published.get("eos_token_id"),
        getattr(config, "eos_token_id", None),
        getattr(config.get_text_config(), "eos_token_id", None),
        getattr(tokenizer, "eos_token_id", None),
    ]
    return _token_ids(sources, vocab_size)


def find_suppressed_ids(published: Mapping[str, Any], vocab_size: int) -> frozenset[int]:
    return _token_ids([published.get("suppress_tokens")], vocab_size)


def _token_ids(sources: list[Any], vocab_size: int) -> frozenset[int]:
    ids = [id_ for source in sources for id_ in (source if isinstance(source, list | tuple) else [source])]
    return frozenset(id_ for id_ in ids if isinstance(id_, int) and 0 <= id_ < vocab_size)


def read_defaults(published: Mapping[str, Any], options: CoreOptions) -> SamplingParams:
    values = _read_parameters(published, options.generation_config).model_dump(exclude_unset=True)
    overrides = options.override_generation_config or {}
    if unknown := [name for name in overrides if name not in _PARAMETERS]:
        raise OptionError(
            f"override_generation_config takes {', '.join(_PARAMETERS)}, but not {unknown[0]!r}."
        )
    values |= {_PARAMETERS[name]: value for name, value in overrides.items()}
    try:
        return SamplingParams(**{name: value for name, value in values.items() if value is not None})
    except RequestError as error:
        raise OptionError(f"In override_generation_config, {error}") from None


def _read_parameters(published: Mapping[str, Any], source: str) -> SamplingParams:
    entries: Mapping[str, Any] | None
    if source == "vllm":
        entries = {}
    elif source == "auto":
        entries = published
    elif (entries := Folder(user_path(source)).read_json(_FILENAME)) is None:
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
