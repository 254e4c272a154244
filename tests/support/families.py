"""A tiny model of each family, with windows, caps and RoPE lengths small enough for short prompts to meet."""

from tests.support.tiny import VOCAB_SIZE, TinyModel

WINDOW = 21
ORIGINAL_LENGTH = 40
_SLIDING, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"


def _rope(**parameters):
    return {"rope_theta": 500.0, **parameters}


def _phi3(head_size, rotary_share):
    count = int(head_size * rotary_share) // 2
    factors = {
        "short_factor": [1 + index / count for index in range(count)],
        "long_factor": [2 + 5 * index / count for index in range(count)],
    }
    return {
        "hidden_size": 4 * head_size,
        "num_attention_heads": 4,
        "original_max_position_embeddings": ORIGINAL_LENGTH,
        "rope_parameters": _rope(rope_type="longrope", partial_rotary_factor=rotary_share, **factors),
    }


def _configs(head_size):
    yarn = _rope(rope_type="yarn", factor=6.4, original_max_position_embeddings=ORIGINAL_LENGTH)
    sized = {"head_dim": head_size}
    windowed = sized | {"sliding_window": WINDOW}
    qwen = windowed | {"use_sliding_window": True, "rope_parameters": yarn, "num_hidden_layers": 3}
    gemma2 = windowed | {"query_pre_attn_scalar": head_size // 2}
    gemma3 = gemma2 | {
        "num_hidden_layers": 4,
        "layer_types": [_SLIDING, _SLIDING, _FULL, _SLIDING],
        "rope_parameters": {
            _SLIDING: {"rope_type": "default", "rope_theta": 60.0},
            _FULL: _rope(rope_type="linear", factor=8.0),
        },
    }
    gemma4 = windowed | {
        "global_head_dim": 2 * head_size,
        "num_hidden_layers": 2,
        "layer_types": [_SLIDING, _FULL],
        "final_logit_softcapping": 4.0,
        "pad_token_id": 0,
        "use_bidirectional_attention": "vision",
        "rope_parameters": {
            _SLIDING: {"rope_type": "default", "rope_theta": 60.0},
            _FULL: _rope(rope_type="proportional", partial_rotary_factor=0.25),
        },
    }
    keys_as_values = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    # The last two read the caches of the two before them.
    small_gemma4 = gemma4 | {
        "num_hidden_layers": 5,
        "layer_types": [_SLIDING, _FULL, _SLIDING, _SLIDING, _FULL],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": VOCAB_SIZE,
    }
    experts = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 64}
    qwen35 = sized | {
        "num_hidden_layers": 3,
        "layer_types": [_LINEAR, _FULL, _LINEAR],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 32,
        "mtp_num_hidden_layers": 1,
        # What a head reads can all but cancel, and its norm then magnifies rounding. With the usual 1e-6,
        # transformers' own logprobs in float32 are up to 2e-4 from those in float64.
        "rms_norm_eps": 1e-3,
        "rope_parameters": _rope(
            rope_type="default", partial_rotary_factor=0.25, mrope_section=[1, 1, 1], mrope_interleaved=True
        ),
    }
    shared_expert = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 96}
    qwen35_moe = qwen35 | shared_expert | {"num_experts": 5, "num_experts_per_tok": 2}
    llama3 = {
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": ORIGINAL_LENGTH,
    }
    return {
        "llama": sized | {"rope_parameters": _rope(rope_type="llama3", factor=8.0, **llama3)},
        "mistral": windowed,
        "mixtral": windowed | {"num_local_experts": 5, "num_experts_per_tok": 2},
        "qwen2": qwen | {"max_window_layers": 1},
        "qwen3": qwen | {"max_window_layers": 2, "attention_bias": True, "tie_word_embeddings": True},
        "qwen3_5": qwen35,
        "qwen3_5_moe": qwen35_moe,
        "qwen3_moe": qwen
        | {"num_experts": 11, "num_experts_per_tok": 3, "moe_intermediate_size": 40, "mlp_only_layers": [1]},
        "gemma": sized | {"num_key_value_heads": 1, "attention_bias": True},
        "gemma2": gemma2
        | {"num_hidden_layers": 4, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0},
        "gemma3_text": gemma3,
        "gemma3": gemma3,
        # Like E2B; like 31B and 12B; and with all that those and 26B-A4B have.
        "gemma4_text": small_gemma4,
        "gemma4_unified": gemma4 | keys_as_values,
        "gemma4": small_gemma4 | keys_as_values | experts,
        "phi3": _phi3(head_size, 0.75) | {"sliding_window": 2 * WINDOW},
    }


FAMILIES = list(_configs(24))


def family_config(model_type, head_size=24):
    return _configs(head_size)[model_type]


def as_published(family, head_size):
    """llama.cpp's converter keeps none of these entries, so a file means what published models have."""
    full_qwen, scaled = {"use_sliding_window": False}, {"query_pre_attn_scalar": head_size}
    gemma3 = scaled | {"num_hidden_layers": 7, "layer_types": None}
    return {
        "mistral": {"sliding_window": None},
        "mixtral": {"sliding_window": None},
        "qwen2": full_qwen,
        "qwen3": full_qwen,
        "qwen3_moe": full_qwen
        | {"norm_topk_prob": True, "moe_intermediate_size": 256, "mlp_only_layers": []},
        "gemma2": scaled,
        "gemma3": gemma3,
        "gemma3_text": gemma3,
    }.get(family, {})


def tiny_family(path, model_type, head_size=24, **changes):
    return TinyModel(path, model_type=model_type, **family_config(model_type, head_size) | changes)
