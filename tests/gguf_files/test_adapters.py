"""Adapters that llama.cpp's converter has made of PEFT's, against peft on the originals."""

import os
import shutil

import gguf
import numpy as np
import pytest
import torch

from engine import LoRARequest, RequestError
from engine.testing.adapters import read_adapter
from tests.gguf_files.converting import convert
from tests.lora.helpers import (
    EVERYTHING,
    Tuned,
    adapt_each_expert,
    assert_mixed_batch_matches,
    edit_tensors,
    open_with_lora,
    run,
    tuned,
)
from tests.support.families import tiny_family
from tests.support.hub import mock_hub

FAMILIES = [
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "gemma2",
    "gemma3_text",
    "gemma3",
    "phi3",
    "mixtral",
    "qwen3_moe",
    "gemma4",
    "qwen3_5",
    "qwen3_5_moe",
]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Each family's model, and its adapter as a GGUF file."""
    pairs, jobs = {}, []
    for family in FAMILIES:
        root = tmp_path_factory.mktemp(family)
        base, folder = tiny_family(root / "base", family), root / "adapter"
        if family in ("mixtral", "qwen3_moe"):
            adapter = adapt_each_expert(folder, base.model)
        else:
            adapter = tuned(
                folder, base.model, **({"target_modules": EVERYTHING} if family == "llama" else {})
            )
        if family == "gemma4":
            # Of a layer that reads another's keys.
            unused = "base_model.model.model.language_model.layers.3.self_attn.k_proj.lora_{}.weight"
            factors = {unused.format("A"): torch.ones(5, 96), unused.format("B"): torch.ones(24, 5)}
            edit_tensors(folder, factors.__or__)
        pairs[family] = base, Tuned(LoRARequest(family, 1, root / "f32.gguf"), adapter.model)
        jobs.append([folder, "--base", base.path, "--outtype", "f32", "--outfile", root / "f32.gguf"])
    root = pairs["llama"][0].path.parent
    jobs.append(
        [root / "adapter", "--base", root / "base", "--outtype", "q8_0", "--outfile", root / "q8.gguf"]
    )
    convert(*jobs, script="convert_lora_to_gguf.py")
    return pairs


@pytest.fixture(scope="module")
def llm(converted):
    with open_with_lora(converted["llama"][0].path) as engine:
        yield engine


@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_match(family, converted):
    base, adapter = converted[family]
    with open_with_lora(base.path) as engine:
        assert_mixed_batch_matches(engine, base.model, adapter)


def test_quantized_factors(llm, converted, tmp_path):
    """The converter stores in Q8_0 whatever has rows of whole blocks, and the rest in 16 bits."""

    def round_as_stored(name, tensor):
        is_turned = "embedding_A" in name
        values = (tensor.T if is_turned else tensor).numpy()
        kind = gguf.GGMLQuantizationType["F16" if values.shape[1] % 32 else "Q8_0"]
        rounded = tensor.new_tensor(gguf.dequantize(gguf.quantize(values, kind), kind))
        return rounded.T if is_turned else rounded

    base = converted["llama"][0]
    folder = shutil.copytree(base.path.parent / "adapter", tmp_path / "rounded")
    edit_tensors(
        folder, lambda tensors: {name: round_as_stored(name, each) for name, each in tensors.items()}
    )
    request = LoRARequest("q8", 1, base.path.parent / "q8.gguf")
    assert_mixed_batch_matches(llm, base.model, Tuned(request, read_adapter(folder, base.model)))


def test_in_a_folder_or_on_the_hub(llm, converted, tmp_path):
    base, adapter = converted["llama"]
    with mock_hub("me/lora-GGUF", tmp_path) as hub:
        shutil.copy(adapter.request.lora_path, hub.folder / "lora-F32.gguf")
        places = hub.folder, "me/lora-GGUF", "me/lora-GGUF/lora-F32.gguf"
        adapters = [Tuned(LoRARequest("a", 1, place), adapter.model) for place in places]
        assert_mixed_batch_matches(llm, base.model, *adapters)


def write(path, tensors, **metadata):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type("adapter")
    for key, value in {"adapter.type": "lora", **metadata}.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, shape in tensors.items():
        writer.add_tensor(name, np.ones(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


K = {"blk.0.attn_k.weight.lora_a": (2, 96), "blk.0.attn_k.weight.lora_b": (48, 2)}


@pytest.mark.parametrize(
    ("tensors", "metadata", "message"),
    [
        (K | {"blk.0.attn_norm.weight": (96,)}, {}, "no low-rank factors.*blk.0.attn_norm.weight"),
        ({name.replace("0", "7"): shape for name, shape in K.items()}, {}, "blk.7.attn_k.weight.lora_a"),
        (dict(list(K.items())[:1]), {}, "only one of lora_a and lora_b for blk.0.attn_k"),
        (K | {"blk.0.attn_k.weight.lora_b": (47, 2)}, {}, "do not fit the model"),
        (K | {"blk.0.attn_k.weight.lora_b": (48, 3)}, {}, r"\[48, 3\], but the model needs \[48, 2\]"),
        (K, {"adapter.type": "control_vector"}, "no LoRA adapter"),
        (K, {"adapter.alora.invocation_tokens": 1}, "adapter.alora.invocation_tokens"),
        (K, {"adapter.lora.alpha": "big"}, "not a number"),
    ],
)
def test_refusals(tensors, metadata, message, llm, tmp_path):
    with pytest.raises(RequestError, match=message):
        run(llm, [[5]], LoRARequest("bad", 1, write(tmp_path / "bad.gguf", tensors, **metadata)))


def test_other_files(llm, converted, sample, tmp_path):
    os.truncate(truncated := write(tmp_path / "truncated.gguf", K), 600)
    for path, message in (
        (sample.model, "no LoRA adapter"),
        (converted["qwen3"][1].request.lora_path, "for the architecture 'qwen3'"),
        (truncated, "truncated.gguf"),
    ):
        with pytest.raises(RequestError, match=message):
            run(llm, [[5]], LoRARequest("bad", 1, path))
