"""The Hugging Face config that a file stands for. Some of it shows only in the tensors."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from engine.plugin import CheckpointError, UnsupportedError
from engine_gguf.container.header import StoredTensor
from engine_gguf.hyperparameters import Hyperparameters

Entries: TypeAlias = dict[str, Any]
ROPE_TENSORS = _FREQUENCIES, _SHORT, _LONG = (
    "rope_freqs.weight",
    "rope_factors_short.weight",
    "rope_factors_long.weight",
)
_DTYPES = {"F32": "float32", "F16": "float16"}
_DEFAULT_THETA = 10000.0
_SLIDING, _FULL = "sliding_attention", "full_attention"
_NOT_MODELS = {"adapter": "a LoRA adapter", "mmproj": "a vision projector", "imatrix": "an importance matrix"}
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


@dataclass(frozen=True)
class Contents:
    name: str
    architecture: str
    sizes: Hyperparameters
    tensors: Mapping[str, StoredTensor]

    def has(self, *endings: str) -> bool:
        return any(name.endswith(endings) for name in self.tensors)

    def require(self, name: str) -> StoredTensor:
        if name not in self.tensors:
            raise CheckpointError(f"{self.name} has no tensor {name}. Download or convert the model again.")
        return self.tensors[name]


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


def make_config(contents: Contents, read_floats: Callable[[StoredTensor], list[float]]) -> Entries:
    sizes, bytes_by_type = contents.sizes, Counter[str]()
    for tensor in contents.tensors.values():
        bytes_by_type[tensor.type_name] += tensor.nbytes
    entries = {
        "vocab_size": contents.require("token_embd.weight").shape[0],
        "tie_word_embeddings": "output.weight" not in contents.tensors,
        # Quantizing loses the dtype. Most models were trained in bfloat16, and some overflow float16.
        "dtype": _DTYPES.get(bytes_by_type.most_common(1)[0][0], "bfloat16"),
        "num_hidden_layers": sizes.block_count,
        "max_position_embeddings": sizes.context_length,
        "hidden_size": sizes.embedding_length,
        "intermediate_size": sizes.feed_forward_length or sizes.expert_feed_forward_length,
        "num_attention_heads": sizes.attention__head_count,
        "num_key_value_heads": sizes.kv_heads,
        "head_dim": sizes.head_size,
        "rms_norm_eps": sizes.attention__layer_norm_rms_epsilon,
        "attention_bias": contents.has("attn_output.bias"),
        "rope_parameters": _rope(contents, read_floats),
        "pad_token_id": None,
    }
    return entries | _FAMILIES[contents.architecture](contents, entries["rope_parameters"])


def make_generation_config(metadata: Mapping[str, Any]) -> Entries:
    return {ours: metadata.get(f"general.sampling.{theirs}") for theirs, ours in _SAMPLING.items()}


def _rope(contents: Contents, read_floats: Callable[[StoredTensor], list[float]]) -> Entries:
    sizes, kind = contents.sizes, contents.sizes.rope__scaling__type
    factor = 1 if kind == "none" else sizes.rope__scaling__factor or sizes.rope__scale_linear or 1
    original = sizes.rope__scaling__original_context_length or sizes.context_length
    num_turned, amplitude = sizes.rope__dimension_count or sizes.head_size, sizes.rope__scaling__attn_factor
    rope: Entries = {"rope_type": "default", "rope_theta": sizes.rope__freq_base or _DEFAULT_THETA}
    if num_turned != sizes.head_size:
        rope["partial_rotary_factor"] = num_turned / max(sizes.head_size, 1)

    def divisors(name: str) -> list[float]:
        tensor = contents.require(name)
        if (tensor.shape, tensor.type_name) != ((num_turned // 2,), "F32") or kind == "yarn":
            raise CheckpointError(
                f"Tensor {name} of {contents.name} should be {num_turned // 2} values of F32, in a model "
                "without YaRN. Convert the model again."
            )
        return [factor * value for value in read_floats(tensor)]

    if contents.has(_FREQUENCIES):
        # Of Llama 3.1's scaling only its result is stored, which is LongRoPE that never switches.
        short = long = divisors(_FREQUENCIES)
        original = sizes.context_length
    elif contents.has(_SHORT, _LONG) or kind == "longrope" or (amplitude not in (0, 1) and kind != "yarn"):
        short, long = divisors(_SHORT), divisors(_LONG)
    elif kind == "yarn":
        ramp = {
            name: getattr(sizes, f"rope__scaling__yarn_{name}")
            for name in ("beta_fast", "beta_slow", "truncate")
        }
        rope |= {name: value for name, value in ramp.items() if value is not None}
        rope |= {"attn_factor": amplitude} if amplitude else {}
        return rope | {
            "rope_type": "yarn",
            "factor": float(factor),
            "original_max_position_embeddings": original,
        }
    else:
        return rope | ({"rope_type": "linear", "factor": factor} if factor != 1 else {})
    return rope | {
        "rope_type": "longrope",
        "short_factor": short,
        "long_factor": long,
        "factor": sizes.context_length / original,
        "attention_factor": amplitude or 1.0,
        "original_max_position_embeddings": original,
    }


def _llama(contents: Contents, rope: Entries) -> Entries:
    sizes, window = contents.sizes, contents.sizes.attention__sliding_window or None
    if sizes.expert_count:
        experts = {"num_local_experts": sizes.expert_count, "num_experts_per_tok": sizes.expert_used_count}
        return {"model_type": "mixtral", "sliding_window": window, **experts}
    if window:
        return {"model_type": "mistral", "sliding_window": window}
    if contents.has("attn_q.bias", "attn_qkv.bias") and not contents.has("attn_output.bias"):
        return {"model_type": "qwen2"}
    return {"model_type": "llama", "mlp_bias": contents.has("ffn_up.bias", "ffn_down.bias")}


def _qwen3_moe(contents: Contents, rope: Entries) -> Entries:
    sizes = contents.sizes
    # Early files give the experts' widths only as a sum.
    width = sizes.expert_feed_forward_length or (sizes.feed_forward_length or 0) // max(
        sizes.expert_used_count, 1
    )
    return {
        "model_type": "qwen3_moe",
        "num_experts": sizes.expert_count,
        "num_experts_per_tok": sizes.expert_used_count,
        "moe_intermediate_size": width,
        "norm_topk_prob": True,
        "mlp_only_layers": [
            layer
            for layer in range(sizes.block_count)
            if any(f"blk.{layer}.ffn_{part}.weight" in contents.tensors for part in ("up", "down"))
        ],
    }


def _gemma2(contents: Contents, rope: Entries) -> Entries:
    sizes = contents.sizes
    caps = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    return {
        "model_type": "gemma2",
        "sliding_window": sizes.attention__sliding_window or 4096,
        "layer_types": _layer_types(sizes, period=2),
        "query_pre_attn_scalar": _query_scalar(sizes, layers_of_27b=46),
        **{name: getattr(sizes, name) or default for name, default in caps.items()},
    }


def _gemma3(contents: Contents, rope: Entries) -> Entries:
    sizes, window = contents.sizes, contents.sizes.attention__sliding_window
    local_rope = {"rope_type": "default", "rope_theta": sizes.rope__freq_base_swa or _DEFAULT_THETA}
    return {
        "model_type": "gemma3_text",
        "sliding_window": window or None,
        "layer_types": _layer_types(sizes, period=6) if window else [_FULL] * sizes.block_count,
        "query_pre_attn_scalar": _query_scalar(sizes, layers_of_27b=62),
        "final_logit_softcapping": sizes.final_logit_softcapping or None,
        "rope_parameters": {_FULL: rope, _SLIDING: local_rope},
    }


def _phi3(contents: Contents, rope: Entries) -> Entries:
    return {
        "model_type": "phi3",
        "sliding_window": contents.sizes.attention__sliding_window or None,
        "original_max_position_embeddings": rope.get(
            "original_max_position_embeddings", contents.sizes.context_length
        ),
    }


def _layer_types(sizes: Hyperparameters, period: int) -> list[str]:
    """The last layer of each period attends to everything. A period of 0 never ends."""
    pattern = (
        period if sizes.attention__sliding_window_pattern is None else sizes.attention__sliding_window_pattern
    )
    if isinstance(pattern, int):
        pattern = [not pattern or (layer + 1) % pattern > 0 for layer in range(sizes.block_count)]
    return [_SLIDING if slides else _FULL for slides in pattern]


def _query_scalar(sizes: Hyperparameters, layers_of_27b: int) -> int:
    """It is not stored, and only the largest model's differs from the head's size."""
    is_27b = sizes.block_count == layers_of_27b
    return sizes.embedding_length // sizes.attention__head_count if is_27b else sizes.head_size


def _plain(model_type: str) -> Callable[[Contents, Entries], Entries]:
    return lambda contents, rope: {"model_type": model_type}


_FAMILIES = {
    "gemma": _plain("gemma"),
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "llama": _llama,
    "phi3": _phi3,
    "qwen2": _plain("qwen2"),
    "qwen3": _plain("qwen3"),
    "qwen3moe": _qwen3_moe,
}
