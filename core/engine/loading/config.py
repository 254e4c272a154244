"""A model's config.json, as transformers understands it. No code from the checkpoint runs."""

import copy
from collections.abc import Mapping
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

from engine.errors import CheckpointError, OptionError, suggest
from engine.loading.rope_spellings import ROPE_ENTRIES, merge_rope
from engine.plugin import Checkpoint
from engine.plugin.files import CONFIG
from engine.plugin.host import PluginHost

_TEXT, _QUANTIZATION = "text_config", "quantization_config"
_EITHER_LEVEL = ("dtype", _QUANTIZATION, "tie_word_embeddings", "torch_dtype")
# In a multimodal config these concern the whole checkpoint. Any other override is for its text model.
_OUTER = ("architectures", "model_type", *_EITHER_LEVEL)
# Stored entries that would win over an override, each with those overrides.
_SUPERSEDED = {
    "dtype": {"torch_dtype"},
    "layer_types": {
        "full_attention_interval",
        "max_window_layers",
        "sliding_window_pattern",
        "use_sliding_window",
    },
    "num_local_experts": {"num_experts"},
    "num_experts": {"num_local_experts"},
    "per_layer_config": {"global_head_dim", "num_global_key_value_heads"},
}
_ALWAYS_KNOWN = sorted(set(ROPE_ENTRIES).union(*_SUPERSEDED.values()))
_COUNTS = (
    "decoder_sparse_step",
    "global_head_dim",
    "head_dim",
    "hidden_size",
    "intermediate_size",
    "linear_conv_kernel_dim",
    "linear_key_head_dim",
    "linear_num_key_heads",
    "linear_num_value_heads",
    "linear_value_head_dim",
    "max_position_embeddings",
    "moe_intermediate_size",
    "num_attention_heads",
    "num_global_key_value_heads",
    "num_hidden_layers",
    "num_key_value_heads",
    "sliding_window",
    "vocab_size",
)
_SCALES = ("attn_logit_softcapping", "final_logit_softcapping", "query_pre_attn_scalar")


def read_config(checkpoint: Checkpoint, host: PluginHost, overrides: Mapping[str, Any]) -> PreTrainedConfig:
    stored = checkpoint.read_json(CONFIG)
    if stored is None or not isinstance(overrides.get("model_type", stored.get("model_type")), str):
        raise CheckpointError(
            f"{checkpoint.name} has no {CONFIG} with a model_type. Give the folder of a Hugging Face model. "
            "For an adapter, give its base model here, and the adapter with each request."
        )
    with host.hooks() as hooks:
        for amendment in hooks.engine_amend_config(entries=stored):
            stored |= amendment
    # transformers fills in the dicts that it is given, and the caller may use these again.
    overrides = for_text = copy.deepcopy(dict(overrides))
    if not isinstance(nested := overrides.pop(_TEXT, {}), dict):
        raise OptionError(f"In hf_overrides, {_TEXT} should be a dict of entries.")
    if isinstance(text := stored.get(_TEXT), dict):
        for_text = {name: value for name, value in overrides.items() if name not in _OUTER} | nested
        text = stored[_TEXT] = _override(text, for_text)
        overrides = {name: overrides[name] for name in overrides.keys() & {*_OUTER, *stored}}
        stored = {name: text[name] for name in _EITHER_LEVEL if text.get(name)} | stored
    else:
        # Model cards give one setting for a multimodal checkpoint and for an export of its text model.
        overrides |= nested
    entries = _override(stored, overrides)
    if (class_names := entries.get("architectures")) is not None:
        entries["architectures"] = list(
            map(str, class_names if isinstance(class_names, list) else [class_names])
        )
    _check_sizes(checkpoint, text if isinstance(text, dict) else entries)
    # A type that transformers lacks may still be known to a plugin; the registry refuses the rest.
    known = entries["model_type"] in CONFIG_MAPPING
    if not known and entries.get("rope_scaling") == {"rope_type": "default"}:
        # It says nothing, and the plain class would warn of it.
        del entries["rope_scaling"]
    try:
        config = (CONFIG_MAPPING[entries["model_type"]] if known else PreTrainedConfig).from_dict(entries)
    except Exception as error:
        cause = " ".join(str(error).split())
        raise CheckpointError(f"The {CONFIG} of {checkpoint.name} is not valid: {cause}") from error
    # By this, transformers knows the repositories whose tokenizer_class is wrong.
    config.name_or_path = checkpoint.name
    _check_effect(config.get_text_config(), for_text)
    return config


def _override(stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    for name in overrides.keys() - {*stored, *_ALWAYS_KNOWN}:
        if "." in name:
            raise OptionError(
                f"hf_overrides has {name!r}. Give a nested entry as a nested dict, without dots."
            )
        if hint := suggest(name, [*stored, *_ALWAYS_KNOWN], closeness=0.9):
            raise OptionError(f"hf_overrides has {name!r}, which the config lacks.{hint}")
    before, after = stored.get(_QUANTIZATION), overrides.get(_QUANTIZATION)
    if isinstance(before, dict) and isinstance(after, dict) and "quant_method" not in after:
        # The overrides go last, where they also win over other spellings.
        kept = {name: value for name, value in before.items() if name not in after}
        overrides = {**overrides, _QUANTIZATION: kept | after}
    superseded = {name for name, others in _SUPERSEDED.items() if others & overrides.keys()}
    return merge_rope({name: value for name, value in stored.items() if name not in superseded}, overrides)


def _check_sizes(checkpoint: Checkpoint, entries: Mapping[str, Any]) -> None:
    # Qwen's configs give a window even when they switch it off.
    if entries.get("use_sliding_window") is False and not entries.get("sliding_window"):
        entries = {**entries, "sliding_window": None}
    for name in (*_COUNTS, *_SCALES):
        size, is_count = entries.get(name), name in _COUNTS
        if isinstance(size, int | float) and not (size > 0 and (isinstance(size, int) or not is_count)):
            kind = "a positive integer" if is_count else "positive"
            raise CheckpointError(
                f"The {CONFIG} of {checkpoint.name} has {name}={size}. It should be {kind}."
            )


def _check_effect(config: PreTrainedConfig, overrides: Mapping[str, Any]) -> None:
    # What differs from layer to layer cannot be read from the whole config.
    checked = set(_COUNTS) - (config.per_layer_attributes or set())
    for name, value in overrides.items():
        if name in checked and value is not None and (actual := getattr(config, name, value)) != value:
            raise OptionError(
                f"hf_overrides has {name}={value!r}, but other entries of the config make it {actual}. "
                "Override those too, such as use_sliding_window for a window."
            )
