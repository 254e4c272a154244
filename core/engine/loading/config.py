"""A model's config.json, as transformers understands it. No code from the checkpoint runs."""

from collections.abc import Mapping
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

from engine.errors import CheckpointError, OptionError, suggest
from engine.loading.files import CONFIG, Files

_ALWAYS_KNOWN = ("rope_parameters", "rope_scaling", "rope_theta", "torch_dtype")
_SIZES = (
    "head_dim",
    "hidden_size",
    "intermediate_size",
    "max_position_embeddings",
    "num_attention_heads",
    "num_hidden_layers",
    "num_key_value_heads",
    "vocab_size",
)


def read_config(files: Files, overrides: Mapping[str, Any]) -> PreTrainedConfig:
    entries = files.read_json(CONFIG)
    if entries is None or not isinstance(overrides.get("model_type", entries.get("model_type")), str):
        raise CheckpointError(
            f"{files.name} has no {CONFIG} with a model_type. Give the folder of a Hugging Face model."
        )
    for name in overrides.keys() - {*entries, *_ALWAYS_KNOWN}:
        if hint := suggest(name, [*entries, *_ALWAYS_KNOWN], closeness=0.9):
            raise OptionError(f"hf_overrides has {name!r}, which the config lacks.{hint}")
    entries = _override(entries, overrides)
    if isinstance(entries.get("architectures"), str):
        entries["architectures"] = [entries["architectures"]]
    for name in _SIZES:
        if isinstance(size := entries.get(name), int) and size < 1:
            raise CheckpointError(f"The {CONFIG} of {files.name} has {name}={size}. It should be positive.")
    # A type that transformers lacks may still be known to a plugin; the registry refuses the rest.
    known = entries["model_type"] in CONFIG_MAPPING
    try:
        return (CONFIG_MAPPING[entries["model_type"]] if known else PreTrainedConfig).from_dict(entries)
    except Exception as error:
        cause = " ".join(str(error).split())
        raise CheckpointError(f"The {CONFIG} of {files.name} is not valid: {cause}") from error


def _override(entries: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Apply overrides so that either spelling of a setting replaces both."""
    if "torch_dtype" in overrides:
        entries.pop("dtype", None)
    if isinstance(rope := entries.get("rope_parameters"), dict) and "rope_theta" in rope:
        entries["rope_theta"] = rope.pop("rope_theta")
    if overrides.keys() & {"rope_scaling", "rope_parameters"}:
        entries.pop("rope_scaling", None)
        entries.pop("rope_parameters", None)
    return entries | dict(overrides)
