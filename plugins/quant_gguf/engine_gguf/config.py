"""The Hugging Face config that a file stands for. Some of it shows only in the tensors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from engine.plugin import CheckpointError, UnsupportedError
from engine_gguf.contents import Config, Contents
from engine_gguf.hyperparameters import Gemma4Hyperparameters, Hyperparameters, Qwen35Hyperparameters
from engine_gguf.rope import DEFAULT_THETA, read_proportional_rope, read_rope

_DTYPES = {frozenset({"F32"}): "float32", frozenset({"F32", "F16"}): "float16"}
_SLIDING, _FULL = "sliding_attention", "full_attention"
_NOT_MODELS = {"adapter": "a LoRA adapter", "mmproj": "a vision projector", "imatrix": "an importance matrix"}
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def find_architecture(metadata: Mapping[str, Any], name: str) -> str:
    architecture = metadata.get("general.architecture")
    if what := _NOT_MODELS.get("mmproj" if architecture == "clip" else str(metadata.get("general.type"))):
        raise UnsupportedError(f"{name} is {what}, not a model. Give the model's own file.")
    if not isinstance(architecture, str) or architecture not in _FAMILIES:
        raise UnsupportedError(
            f"{name} has the architecture {architecture!r:.60}, which is not supported. "
            f"Use one of {', '.join(_FAMILIES)}."
        )
    if any(key.startswith("prism.hadamard.") for key in metadata):
        raise UnsupportedError(f"{name} needs a Hadamard transform (prism.hadamard). Use another conversion.")
    return architecture


def make_config(contents: Contents) -> Config:
    sizes, types = contents.sizes, frozenset(tensor.type_name for tensor in contents.tensors.values())
    entries: Config = {
        "vocab_size": contents.require("token_embd.weight").shape[0],
        "tie_word_embeddings": "output.weight" not in contents.tensors,
        # Quantizing loses the dtype. Most models were trained in bfloat16, and some overflow float16.
        "dtype": _DTYPES.get(types, "bfloat16"),
        "num_hidden_layers": sizes.num_layers,
        "max_position_embeddings": sizes.context_length,
        "hidden_size": sizes.embedding_length,
        "intermediate_size": sizes.feed_forward_length,
        "num_attention_heads": sizes.attention__head_count,
        "num_key_value_heads": sizes.kv_heads,
        "head_dim": sizes.head_size,
        "rms_norm_eps": sizes.attention__layer_norm_rms_epsilon,
        "attention_bias": contents.has("attn_output.bias"),
        "rope_parameters": read_rope(contents),
        "attn_logit_softcapping": sizes.attn_logit_softcapping or None,
        "final_logit_softcapping": sizes.final_logit_softcapping or None,
        "pad_token_id": None,
    }
    return entries | _FAMILIES[contents.architecture](contents, entries["rope_parameters"])


def make_generation_config(metadata: Mapping[str, Any]) -> Config:
    sampling = {ours: metadata.get(f"general.sampling.{theirs}") for theirs, ours in _SAMPLING.items()}
    return sampling | {"suppress_tokens": metadata.get("tokenizer.ggml.suppress_tokens")}


def _llama(contents: Contents, rope: Config) -> Config:
    sizes, window = contents.sizes, contents.sizes.attention__sliding_window or None
    if sizes.expert_count:
        experts = {"num_local_experts": sizes.expert_count, "num_experts_per_tok": sizes.expert_used_count}
        return {"model_type": "mixtral", "sliding_window": window, **experts}
    if window:
        return {"model_type": "mistral", "sliding_window": window}
    if contents.has("attn_q.bias", "attn_qkv.bias") and not contents.has("attn_output.bias"):
        return {"model_type": "qwen2"}
    return {"model_type": "llama", "mlp_bias": contents.has("ffn_up.bias", "ffn_down.bias")}


def _qwen3_moe(contents: Contents, rope: Config) -> Config:
    sizes = contents.sizes
    # Early files give the experts' widths only as a sum.
    width = sizes.expert_feed_forward_length or sizes.feed_forward_length // max(sizes.expert_used_count, 1)
    return {
        "model_type": "qwen3_moe",
        "num_experts": sizes.expert_count,
        "num_experts_per_tok": sizes.expert_used_count,
        "moe_intermediate_size": width,
        "norm_topk_prob": True,
    }


def _qwen35(contents: Contents, rope: Config) -> Config:
    sizes = contents.sizes
    assert isinstance(sizes, Qwen35Hyperparameters)
    if sizes.num_layers < 1:
        raise UnsupportedError(
            f"{contents.name} has no layers but those that draft. Give the model's own file."
        )
    usual = [(layer + 1) % sizes.full_attention_interval > 0 for layer in range(sizes.block_count)]
    stated = sizes.attention__recurrent_layers
    recurrent = _by_layer(contents, "attention.recurrent_layers", usual if stated is None else stated)
    return {
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention" if each else _FULL for each in recurrent],
        "linear_conv_kernel_dim": sizes.ssm__conv_kernel,
        "linear_num_key_heads": sizes.ssm__group_count,
        "linear_key_head_dim": sizes.ssm__state_size,
        "linear_num_value_heads": sizes.ssm__time_step_rank,
        "linear_value_head_dim": sizes.ssm__inner_size // sizes.ssm__time_step_rank,
        # Unsaid, it would be a quarter.
        "rope_parameters": {"partial_rotary_factor": 1.0} | rope,
    }


def _qwen35_moe(contents: Contents, rope: Config) -> Config:
    sizes = contents.sizes
    assert isinstance(sizes, Qwen35Hyperparameters)
    shared_width = sizes.expert_shared_feed_forward_length or sizes.feed_forward_length
    own = {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": shared_width}
    return _qwen3_moe(contents, rope) | _qwen35(contents, rope) | own


def _gemma2(contents: Contents, rope: Config) -> Config:
    sizes = contents.sizes
    if sizes.rope__freq_base_swa not in (0, rope["rope_theta"]):
        raise UnsupportedError(
            f"{contents.name} has a gemma2.rope.freq_base_swa of its own, but Gemma 2 has one RoPE for all "
            "layers. Use a file that llama.cpp's converter wrote."
        )
    caps = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    return {
        "model_type": "gemma2",
        "sliding_window": sizes.attention__sliding_window or 4096,
        "layer_types": _layer_types(contents, period=2),
        "query_pre_attn_scalar": _query_scalar(sizes, layers_of_27b=46),
        **{name: getattr(sizes, name) or default for name, default in caps.items()},
    }


def _gemma3(contents: Contents, rope: Config) -> Config:
    sizes, window = contents.sizes, contents.sizes.attention__sliding_window
    local_rope = {"rope_type": "default", "rope_theta": sizes.rope__freq_base_swa or DEFAULT_THETA}
    return {
        "model_type": "gemma3_text",
        "sliding_window": window or None,
        "layer_types": _layer_types(contents, period=6) if window else [_FULL] * sizes.block_count,
        "query_pre_attn_scalar": _query_scalar(sizes, layers_of_27b=62),
        "rope_parameters": {_FULL: rope, _SLIDING: local_rope},
    }


def _gemma4(contents: Contents, rope: Config) -> Config:
    sizes = contents.sizes
    assert isinstance(sizes, Gemma4Hyperparameters)
    slides = _by_layer(contents, "attention.sliding_window_pattern", sizes.attention__sliding_window_pattern)
    kv_heads = _by_layer(contents, "attention.head_count_kv", sizes.kv_head_counts)
    widths = _by_layer(contents, "feed_forward_length", sizes.feed_forward_lengths)
    local_size, vocab_size = sizes.attention__key_length_swa, contents.require("token_embd.weight").shape[0]
    local_rope = {
        "rope_type": "default",
        "rope_theta": sizes.rope__freq_base_swa or DEFAULT_THETA,
        "partial_rotary_factor": (sizes.rope__dimension_count_swa or local_size) / local_size,
    }
    full_layers = [layer for layer, each in enumerate(slides) if not each]
    values = (f"blk.{layer}.attn_{each}.weight" for layer in full_layers for each in ("v", "qkv"))
    return {
        "model_type": "gemma4_text",
        "sliding_window": sizes.attention__sliding_window,
        "layer_types": [_SLIDING if each else _FULL for each in slides],
        "rope_parameters": {_FULL: read_proportional_rope(contents), _SLIDING: local_rope},
        "head_dim": local_size,
        "per_layer_config": {
            layer: {
                "head_dim": local_size if slides[layer] else sizes.head_size,
                "num_key_value_heads": count,
            }
            for layer, count in enumerate(kv_heads)
        },
        "attention_k_eq_v": not any(name in contents.tensors for name in values),
        "num_kv_shared_layers": sizes.attention__shared_kv_layers,
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": sizes.embedding_length_per_layer_input,
        "vocab_size_per_layer_input": vocab_size,
        "enable_moe_block": contents.has("ffn_gate_inp.weight"),
        "num_experts": sizes.expert_count,
        "top_k_experts": sizes.expert_used_count,
        "moe_intermediate_size": sizes.expert_feed_forward_length,
    }


def _phi3(contents: Contents, rope: Config) -> Config:
    return {
        "model_type": "phi3",
        "sliding_window": contents.sizes.attention__sliding_window or None,
        "original_max_position_embeddings": rope.get(
            "original_max_position_embeddings", contents.sizes.context_length
        ),
    }


def _layer_types(contents: Contents, period: int) -> list[str]:
    """The last layer of each period attends to everything. A period of 0 never ends."""
    stated = contents.sizes.attention__sliding_window_pattern
    if isinstance(pattern := period if stated is None else stated, int):
        pattern = [not pattern or (layer + 1) % pattern > 0 for layer in range(contents.sizes.block_count)]
    slides = _by_layer(contents, "attention.sliding_window_pattern", pattern)
    return [_SLIDING if each else _FULL for each in slides]


def _by_layer(contents: Contents, key: str, value: int | Sequence[int]) -> Sequence[int]:
    """For the layers that run."""
    sizes = contents.sizes
    if not (isinstance(value, int) or len(value) == sizes.block_count):
        raise CheckpointError(
            f"{contents.name} has {len(value)} values in {contents.architecture}.{key}, for "
            f"{sizes.block_count} layers. Convert the model again."
        )
    return [value] * sizes.num_layers if isinstance(value, int) else value[: sizes.num_layers]


def _query_scalar(sizes: Hyperparameters, layers_of_27b: int) -> int:
    """It is not stored, and only the largest model's differs from the head's size."""
    is_27b = sizes.block_count == layers_of_27b
    return sizes.embedding_length // sizes.attention__head_count if is_27b else sizes.head_size


def _plain(model_type: str) -> Callable[[Contents, Config], Config]:
    return lambda contents, rope: {"model_type": model_type}


_FAMILIES = {
    "gemma": _plain("gemma"),
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "llama": _llama,
    "phi3": _phi3,
    "qwen2": _plain("qwen2"),
    "qwen3": _plain("qwen3"),
    "qwen3moe": _qwen3_moe,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35_moe,
}
