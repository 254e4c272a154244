"""Entries of a config that change what a model computes. A family either implements one or refuses it."""

from collections.abc import Collection

from transformers import PreTrainedConfig

from engine.errors import UnsupportedError
from engine.kernels import Activation

# Each with the value that switches it off, besides null. Those that come with tensors of their own, such as
# biases and shared experts, need no entry: an unused tensor fails the load.
_OFF_AT: dict[str, object] = {
    "attention_chunk_size": None,
    "attention_multiplier": None,
    "attn_logit_softcapping": None,
    "clip_qkv": None,
    "dual_chunk_attention_config": None,
    "embedding_multiplier": 1,
    "final_logit_softcapping": None,
    "interleaved_sliding_window": None,
    "is_causal": True,
    "layer_types": None,
    "llama_4_scaling": None,
    "logit_scale": 1,
    "logits_scaling": 1,
    "no_rope_layers": None,
    "num_kv_shared_layers": 0,
    "per_layer_config": {},
    "query_pre_attn_scalar": None,
    "residual_multiplier": 1,
    "sliding_window": None,
    "use_bidirectional_attention": False,
}
_MAY_VARY = {"head_dim", "num_key_value_heads"}
_FULL = "full_attention"
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def refuse_features(config: PreTrainedConfig, implemented: Collection[str]) -> None:
    entries = config.to_dict()
    used = {name for name, off in _OFF_AT.items() if entries.get(name) not in (None, off)}
    # Converters leave these two behind, with values that change nothing.
    if isinstance(window := entries.get("sliding_window"), int) and window >= config.max_position_embeddings:
        used.discard("sliding_window")
    if set(entries.get("layer_types") or ()) == {_FULL} and "sliding_window" not in used:
        used.discard("layer_types")
    if entries.get("use_bidirectional_attention") == "vision":
        used.discard("use_bidirectional_attention")
    if names := sorted(used - set(implemented)):
        raise UnsupportedError(
            f"The config sets {' and '.join(names)}, which is not supported for {config.model_type} models. "
            f"If the model does not rely on that, pass hf_overrides={dict.fromkeys(names)}."
        )
    if varying := sorted((config.per_layer_attributes or set()) - _MAY_VARY):
        raise UnsupportedError(
            f"The config's per_layer_config sets {' and '.join(varying)}. Only "
            f"{' and '.join(sorted(_MAY_VARY))} may differ from layer to layer."
        )


def window_of(config: PreTrainedConfig, layer: int) -> int | None:
    """Without `layer_types`, a window is every layer's."""
    has_types = getattr(config, "layer_types", None)
    is_full = has_types and is_full_attention(config, layer, other_type="sliding_attention")
    return None if is_full else getattr(config, "sliding_window", None)


def is_full_attention(config: PreTrainedConfig, layer: int, *, other_type: str) -> bool:
    if (layer_type := config.layer_types[layer]) not in (_FULL, other_type):
        raise UnsupportedError(
            f"The config's layer_types has {layer_type!r}, which is not supported; "
            f"the types are {_FULL} and {other_type}."
        )
    return bool(layer_type == _FULL)


def activation_named(key: str, name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise UnsupportedError(
            f"{key} {name!r} is not supported; the activations are {', '.join(_ACTIVATIONS)}."
        )
    return _ACTIVATIONS[name]
