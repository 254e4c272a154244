"""Tiny GGUF files, written with the `gguf` package and named by its tables."""

import itertools
import re
from dataclasses import dataclass, field
from functools import cache

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file

from engine.testing import Sample, random_model
from tests.support.ggml import random_blocks

_EXPERT = re.compile(r"model\.(layers\.\d+)\.(\w+)\.experts\.(\d+)\.")


@dataclass
class Draft:
    """What a file will hold. Tests alter it before they save it."""

    architecture: str = "llama"
    metadata: dict = field(default_factory=dict)
    tensors: dict = field(default_factory=dict)
    """Each is an array, and its type's name."""

    def save(self, path, **options):
        writer = gguf.GGUFWriter(path, self.architecture, **options)
        for key, value in self.metadata.items():
            is_size = type(value) is int and value >= 0
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if is_size else gguf.GGUFValueType.get_type(value)
            )
        for name, (array, type_name) in self.tensors.items():
            writer.add_tensor(name, array, raw_dtype=gguf.GGMLQuantizationType[type_name])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


@cache
def _names_of(architecture):
    known = {each: key for key, each in gguf.MODEL_ARCH_NAMES.items()}
    return gguf.get_tensor_name_map(known[architecture], 32)


def place_in_file(name, architecture):
    """The GGUF name of a Hugging Face tensor, and its place among the experts."""
    name = name.replace("language_model.", "")
    expert = _EXPERT.match(name)
    if expert:
        parent = f"{expert[1]}.feed_forward" if architecture == "llama" else f"model.{expert[1]}.mlp"
        name = f"{parent}.experts.{name[expert.end() :]}"
    names = _names_of(architecture)
    return names.get_name(name, (".weight", ".bias")), expert and int(expert[3])


def rows_in_file(name, config):
    """For a Llama's q and k, the Hugging Face row that each of the file's holds."""
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}.get(
        name.split(".")[-2]
    )
    if not heads:
        return slice(None)
    size = _head_size(config)
    return [head * size + row % 2 * size // 2 + row // 2 for head in range(heads) for row in range(size)]


def draft_sample(folder, types=("Q8_0",), model=None, gain=None):
    """A Llama or a Mixtral whose matrices have these types by turns, and the folder of its reference.

    With a `gain`, NVFP4 tensors come with a `.scale` of about that.
    """
    model, reference = model or random_model(), folder / "reference"
    model.save_pretrained(reference)
    dense = {name: tensor.clone() for name, tensor in load_file(reference / "model.safetensors").items()}
    stored, chosen, turns = {}, {}, itertools.cycle(types)
    for seed, name in enumerate(sorted(dense, key=lambda name: [part.zfill(3) for part in name.split(".")])):
        (own, expert), tensor, rows = (
            place_in_file(name, "llama"),
            dense[name],
            rows_in_file(name, model.config),
        )
        if own not in chosen:
            chosen[own] = next(turns) if tensor.dim() == 2 and "gate_inp" not in own else "F32"
        if chosen[own] in ("F32", "F16", "BF16"):
            kind = gguf.GGMLQuantizationType[chosen[own]]
            data = gguf.quantize(tensor[rows].numpy(), kind)
            values = torch.from_numpy(gguf.dequantize(data, kind))
        elif chosen[own] == "NVFP4" and gain:
            scale = np.float32(gain * (1 + seed / 8))
            data, values = random_blocks("NVFP4", *tensor.shape, seed, spread=1 / gain)
            values *= float(scale)
            stored.setdefault(own.replace(".weight", ".scale"), []).append(scale)
            stored.setdefault(own.replace(".weight", ".input_scale"), []).append(scale)
        else:
            data, values = random_blocks(chosen[own], *tensor.shape, seed)
        tensor[rows] = values
        stored[own] = data if expert is None else [*stored.get(own, []), np.asarray(data)]
    save_file(dense, reference / "model.safetensors", {"format": "pt"})
    tensors = {name: (np.asarray(data), chosen.get(name, "F32")) for name, data in stored.items()}
    return Draft(metadata=_describe(model.config), tensors=tensors), reference


def gguf_sample(folder, *arguments, **options):
    draft, reference = draft_sample(folder, *arguments, **options)
    return Sample(draft.save(folder / "model.gguf"), reference)


def _head_size(config):
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _describe(config):
    entries = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": _head_size(config),
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(config.rope_parameters["rope_theta"]),
    }
    if config.model_type == "mixtral":
        entries |= {"expert_count": config.num_local_experts, "expert_used_count": config.num_experts_per_tok}
    return {f"llama.{key}": value for key, value in entries.items()}
