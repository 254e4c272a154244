"""A checkpoint in some format beside the dense one that it stands for, and a way to make a tiny pair."""

import copy
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)

# No size is a power of two, and none is a multiple of 128.
_SIZES = {
    "vocab_size": 331,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "patch_size": 4}
_GEMMA_VISION = _VISION | {"num_hidden_layers": 1, "num_attention_heads": 1}
_QWEN_VISION = _VISION | {"depth": 1, "num_heads": 1, "out_hidden_size": 8, "num_position_embeddings": 4}
# What a multimodal config has beside its text model's.
_TOWERS: dict[str, dict[str, Any]] = {
    "gemma3": {"vision_config": _GEMMA_VISION | {"image_size": 8}, "mm_tokens_per_image": 4},
    "gemma4": {"vision_config": _GEMMA_VISION | {"num_key_value_heads": 1, "position_embedding_size": 4}},
    "gemma4_unified": {"vision_config": {"patch_size": 1, "mm_embed_dim": 8, "output_proj_dims": 8}},
    "qwen3_5": {"vision_config": _QWEN_VISION},
    "qwen3_5_moe": {"vision_config": _QWEN_VISION},
}
_MERGED_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_WEIGHTS = "model.safetensors"
# Only the eager code has soft caps, and experts of any width.
_PLAIN_CODE: dict[str, Any] = {"attn_implementation": "eager", "experts_implementation": "eager"}


@dataclass(frozen=True)
class Sample:
    model: Path
    """What `LLM` opens."""
    reference: Path
    """A dense float32 checkpoint for transformers, whose weights are the model's, dequantized."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Any that the format needs, such as `quantization`."""
    plugins: Sequence[object] = ()
    """Any that are not installed."""


@dataclass(frozen=True)
class Packed:
    tensors: Mapping[str, Tensor]
    """What is stored in place of a module's `weight`, by the names that follow the module's."""
    matrix: Tensor
    """What those stand for, according to code other than the plugin's."""


def random_model(model_type: str = "llama", **config: Any) -> PreTrainedModel:
    """A tiny float32 model of transformers', the same each time."""
    entries = copy.deepcopy(_SIZES | config)
    if model_type in _TOWERS:
        tied = {"tie_word_embeddings": entries.get("tie_word_embeddings", model_type.startswith("gemma"))}
        entries = {"text_config": entries, **tied, **copy.deepcopy(_TOWERS[model_type])}
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = instantiate(AutoConfig.for_model(model_type, **entries), torch.float32)
        # Large enough that attention is sharp, and that a norm or bias left out shows.
        for name, parameter in model.named_parameters():
            spread = 1.5 / parameter.shape[-1] ** 0.5 if parameter.dim() > 1 else 0.2
            # Gains start at one, or at zero where the model adds that.
            is_gain = name.endswith("scale") or "norm" in name
            parameter.normal_(float(is_gain and parameter.any()), spread)
            # Gemma 4 leaves the scaling of scores to this norm.
            if model_type.startswith("gemma4") and "k_norm" in name:
                parameter.div_(len(parameter) ** 0.5)
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.copy_(torch.randint(8, 20, buffer.shape) / 16)
    return model


def instantiate(config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    model: PreTrainedModel = _auto_class(config).from_config(config, dtype=dtype, **_PLAIN_CODE)
    model.eval()
    return model


def load_reference(folder: Path) -> PreTrainedModel:
    auto_class = _auto_class(AutoConfig.from_pretrained(folder))
    model: PreTrainedModel = auto_class.from_pretrained(folder, dtype=torch.float32, **_PLAIN_CODE)
    return model


def _auto_class(config: PreTrainedConfig) -> Any:
    return AutoModelForImageTextToText if config.model_type in _TOWERS else AutoModelForCausalLM


def write_sample(
    folder: Path,
    pack: Callable[[str, Tensor], Packed | None],
    quantization_config: Mapping[str, Any] | None = None,
    model: PreTrainedModel | None = None,
) -> Sample:
    """Save a model, by default `random_model()`, both ways. `pack` gets each matrix and its module's name.

    If it packs an expert that transformers saves merged with others, they are all stored apart.
    """
    sample = Sample(folder / "model", folder / "reference")
    (model or random_model()).save_pretrained(sample.reference)
    dense = {name: tensor.clone() for name, tensor in load_file(sample.reference / _WEIGHTS).items()}
    apart = dict(_take_experts_apart(dense))
    stored = {name: tensor if name in dense else tensor.clone() for name, tensor in apart.items()}
    has_packed_experts = False
    for name, tensor in apart.items():
        module = name.removesuffix(".weight")
        if tensor.dim() == 2 and module != name and (packed := pack(module, tensor.clone())):
            del stored[name]
            stored |= {f"{module}.{part}": each.contiguous() for part, each in packed.tensors.items()}
            tensor.copy_(packed.matrix.detach())
            has_packed_experts |= name not in dense
    if not has_packed_experts:
        stored = {name: each for name, each in stored.items() if name in dense or name not in apart}
        stored |= {name: each for name, each in dense.items() if name not in apart}
    save_file(dense, sample.reference / _WEIGHTS, {"format": "pt"})

    sample.model.mkdir()
    save_file(stored, sample.model / _WEIGHTS, {"format": "pt"})
    config = json.loads((sample.reference / "config.json").read_bytes())
    if quantization_config:
        config["quantization_config"] = quantization_config
    (sample.model / "config.json").write_text(json.dumps(config))
    return sample


def _take_experts_apart(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """As views."""
    for name, tensor in tensors.items():
        experts, _, merged = name.rpartition(".")
        if not (projections := _MERGED_EXPERTS.get(merged)):
            yield name, tensor
            continue
        for expert, matrices in enumerate(tensor):
            for projection, matrix in zip(projections, matrices.chunk(len(projections)), strict=True):
                yield f"{experts}.{expert}.{projection}.weight", matrix
