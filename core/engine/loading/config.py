"""A model's config.json, as transformers understands it. No code from the checkpoint runs."""

from collections.abc import Mapping
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

from engine.errors import CheckpointError, OptionError, suggest
from engine.loading.files import CONFIG, Files

_TEXT = "text_config"
_ALWAYS_KNOWN = ("rope_parameters", "rope_scaling", "rope_theta", "torch_dtype")
_EITHER_LEVEL = ("dtype", "quantization_config", "torch_dtype")
# In a multimodal config these concern the whole checkpoint. Any other override is for its text model.
_OUTER = ("architectures", "model_type", *_EITHER_LEVEL)
_POSITIVE = (
    "attn_logit_softcapping",
    "decoder_sparse_step",
    "final_logit_softcapping",
    "head_dim",
    "hidden_size",
    "intermediate_size",
    "max_position_embeddings",
    "moe_intermediate_size",
    "num_attention_heads",
    "num_hidden_layers",
    "num_key_value_heads",
    "query_pre_attn_scalar",
    "sliding_window",
    "vocab_size",
)


def read_config(files: Files, overrides: Mapping[str, Any]) -> PreTrainedConfig:
    entries = files.read_json(CONFIG)
    if entries is None or not isinstance(overrides.get("model_type", entries.get("model_type")), str):
        raise CheckpointError(
            f"{files.name} has no {CONFIG} with a model_type. Give the folder of a Hugging Face model."
        )
    if isinstance(text := entries.get(_TEXT), dict):
        for_text = {name: value for name, value in overrides.items() if name not in (*_OUTER, _TEXT)}
        if not isinstance(nested := overrides.get(_TEXT, {}), dict):
            raise OptionError(f"In hf_overrides, {_TEXT} should be a dict of entries.")
        text = entries[_TEXT] = _override(text, for_text | nested)
        overrides = {name: overrides[name] for name in overrides.keys() & {*_OUTER, *entries} - {_TEXT}}
        entries = {name: text[name] for name in _EITHER_LEVEL if text.get(name)} | entries
    entries = _override(entries, overrides)
    if isinstance(entries.get("architectures"), str):
        entries["architectures"] = [entries["architectures"]]
    _check_sizes(files, text if isinstance(text, dict) else entries)
    # A type that transformers lacks may still be known to a plugin; the registry refuses the rest.
    known = entries["model_type"] in CONFIG_MAPPING
    try:
        return (CONFIG_MAPPING[entries["model_type"]] if known else PreTrainedConfig).from_dict(entries)
    except Exception as error:
        cause = " ".join(str(error).split())
        raise CheckpointError(f"The {CONFIG} of {files.name} is not valid: {cause}") from error


def _override(entries: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Apply overrides so that either spelling of a setting replaces both."""
    for name in overrides.keys() - {*entries, *_ALWAYS_KNOWN}:
        if hint := suggest(name, [*entries, *_ALWAYS_KNOWN], closeness=0.9):
            raise OptionError(f"hf_overrides has {name!r}, which the config lacks.{hint}")
    if "torch_dtype" in overrides:
        entries.pop("dtype", None)
    rope = entries.get("rope_parameters")
    rope = rope if isinstance(rope, dict) else {}
    # Where the parameters go by layer type, the older spellings mean those of the full layers.
    full = rope.get("full_attention") or rope
    if "rope_theta" in overrides:
        full.pop("rope_theta", None)
    if overrides.keys() & {"rope_scaling", "rope_parameters"}:
        entries.pop("rope_scaling", None)
        if "rope_theta" in full:
            entries["rope_theta"] = full["rope_theta"]
        full.clear()
        if not rope:
            entries.pop("rope_parameters", None)
    entries |= overrides
    # Not every config class reads the oldest spelling of the type.
    if isinstance(scaling := entries.get("rope_scaling"), dict) and "type" in scaling:
        entries["rope_scaling"] = {"rope_type": scaling["type"], **scaling}
    return entries


def _check_sizes(files: Files, entries: Mapping[str, Any]) -> None:
    for name in _POSITIVE:
        # Qwen's configs give a window even when they switch it off.
        is_unused = name == "sliding_window" and entries.get("use_sliding_window") is False
        if isinstance(size := entries.get(name), int | float) and not size > 0 and not is_unused:
            raise CheckpointError(f"The {CONFIG} of {files.name} has {name}={size}. It should be positive.")
