"""The ways in which files arrange their tensors, and what is wrong with some."""

import re

import gguf
import numpy as np
import pytest
import torch

from engine import CheckpointError, UnsupportedError
from engine.testing import Sample, random_model
from engine_gguf.block_types import BLOCK_TYPES
from tests.formats.helpers import assert_logits_match, assert_weights_equal
from tests.gguf_files.helpers import plan
from tests.gguf_files.writing import draft_sample, gguf_sample, place_in_file
from tests.support import llama_cpp
from tests.support.tiny import GRAPHS

EXPERTS = 5
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 32}


def mixtral(**sizes):
    return random_model("mixtral", num_local_experts=EXPERTS, **sizes)


def fuse(draft, parts, whole, axis=0):
    for name in [name for name in draft.tensors if f".{parts[0]}." in name]:
        arrays, types = zip(*(draft.tensors.pop(name.replace(parts[0], part)) for part in parts), strict=True)
        draft.tensors[name.replace(parts[0], whole)] = np.concatenate(arrays, axis), types[0]


def separate_experts(draft):
    for name in [name for name in draft.tensors if "_exps" in name]:
        array, type_name = draft.tensors.pop(name)
        draft.tensors |= {name.replace("_exps", f".{n}"): (each, type_name) for n, each in enumerate(array)}


ARRANGEMENTS = {
    "merged": lambda draft: None,
    "per expert": separate_experts,
    "gate with up": lambda draft: fuse(draft, ("ffn_gate_exps", "ffn_up_exps"), "ffn_gate_up_exps", axis=1),
    "q with k and v": lambda draft: fuse(draft, ("attn_q", "attn_k", "attn_v"), "attn_qkv"),
}


@pytest.mark.parametrize("type_name", ["Q4_0", "F16"])
@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_arrangements(arrangement, type_name, tmp_path):
    draft, reference = draft_sample(tmp_path, [type_name], mixtral())
    ARRANGEMENTS[arrangement](draft)
    assert_logits_match(Sample(draft.save(tmp_path / "model.gguf"), reference), **SMALL)


def test_a_type_for_each_tensor(device, tmp_path):
    sample = gguf_sample(tmp_path, ["Q8_0", "Q4_0", "Q5_0", "F16", "Q4_0", "Q8_0", "BF16", "F32"], mixtral())
    assert_weights_equal("gguf", sample)
    assert GRAPHS[device] in assert_logits_match(sample, device=device, **SMALL).features


def test_the_reference_kernels(tmp_path):
    assert_logits_match(gguf_sample(tmp_path, ["Q8_0", "Q4_0"], mixtral()), kernels="torch")


def test_a_scale_for_each_expert(device, tmp_path):
    model = mixtral(hidden_size=192, intermediate_size=128, num_hidden_layers=1)
    assert_logits_match(gguf_sample(tmp_path, ["NVFP4"], model, gain=1e-4), device=device, **SMALL)


@pytest.mark.parametrize(
    "config",
    [{"tie_word_embeddings": True}, {"attention_bias": True, "mlp_bias": True}, {"model_type": "qwen2"}],
    ids=["tied", "biases", "biases of q, k and v"],
)
def test_what_only_the_tensors_tell(config, tmp_path):
    assert_logits_match(gguf_sample(tmp_path, model=random_model(**config)), **SMALL)


@pytest.mark.parametrize(
    ("type_name", "dtype"),
    [("F32", "float32"), ("F16", "float16"), ("BF16", "bfloat16"), ("Q8_0", "bfloat16")],
)
def test_the_dtype_follows_the_file_and_the_format_may_be_named(type_name, dtype, tmp_path):
    found = plan(gguf_sample(tmp_path, [type_name]).model, quantization="GGUF", load_format="gguf").plan
    assert (found.dtype, "gguf" in found.formats) == (dtype, True)


def test_another_format_is_not_found_in_it(sample):
    with pytest.raises(UnsupportedError, match="in the awq format; they are gguf"):
        plan(sample.model, quantization="awq")


def test_any_missing_tensor_is_named_as_in_the_file(tmp_path, no_weights_read):
    model = mixtral(num_hidden_layers=1)
    draft, _ = draft_sample(tmp_path, model=model)
    # Without a head, a model is tied.
    for name in draft.tensors.keys() - {"output.weight"}:
        tensor = draft.tensors.pop(name)
        with pytest.raises(CheckpointError, match=re.escape(name)):
            plan(draft.save(tmp_path / "model.gguf"))
        draft.tensors[name] = tensor


@pytest.mark.parametrize(
    ("name", "array", "type_name", "message"),
    [
        ("blk.0.ssm_a", np.ones(4, np.float32), "F32", "does not account for: blk.0.ssm_a"),
        ("lm_head.ggml_FOO", np.ones(4, np.float32), "F32", "does not account for: lm_head.ggml_FOO"),
        ("output.ggml_FOO", np.ones(4, np.float32), "F32", "does not account for: output.ggml_FOO"),
        ("blk.9.attn_norm.weight", np.ones(96, np.float32), "F32", "does not account for: model.layers.9"),
        ("blk.0.attn_v.weight", np.ones((32, 96), np.int32), "I32", "attn_v.weight .* the type I32"),
        ("blk.0.attn_v.weight", np.ones((64, 96), np.float32), "F32", r"\[64, 96\].* blk.0.attn_v.weight"),
        ("blk.0.attn_k.weight", np.ones((34, 96), np.float32), "F32", "attn_k.weight .* the model's heads"),
        ("blk.0.attn_qkv.weight", np.ones((160, 96), np.float32), "F32", "q_proj"),
        ("blk.0.attn_norm.weight", np.ones(102, np.uint8), "Q8_0", "blk.0.attn_norm.weight"),
        ("rope_freqs.weight", np.ones(7, np.float32), "F32", "rope_freqs.weight .* 8 values"),
        ("rope_freqs.weight", np.zeros(8, np.float32), "F32", "positive"),
        ("rope_factors_long.weight", np.ones(8, np.float32), "F32", "no tensor rope_factors_short.weight"),
    ],
)
def test_a_tensor_that_does_not_fit(name, array, type_name, message, draft, tmp_path, no_weights_read):
    draft.tensors[name] = array, type_name
    with pytest.raises((CheckpointError, UnsupportedError), match=message):
        plan(draft.save(tmp_path / "model.gguf"))


def test_absurdly_many_experts(draft, tmp_path):
    draft.metadata |= {"llama.expert_count": 1024, "llama.expert_used_count": 2}
    tensor = np.ones((1024, 2, 1), np.float32), "F32"
    draft.tensors |= {f"blk.{layer}.ffn_gate_up_exps.weight": tensor for layer in range(1000)}
    with pytest.raises(CheckpointError, match="counting each expert's"):
        plan(draft.save(tmp_path / "model.gguf"))


def test_a_large_float16_embedding_does_not_decide_the_dtype(tmp_path):
    sample = gguf_sample(tmp_path, ["F16", "F16", *["Q4_0"] * 14])
    assert plan(sample.model).plan.dtype == "bfloat16"


def test_a_file_that_shrinks_while_it_loads(sample):
    blueprint = plan(sample.model)
    sample.model.write_bytes(b"")
    with pytest.raises(CheckpointError, match="shrank"):
        blueprint.checkpoint.read("model.norm.weight", torch.device("cpu"))


def dummy_weights(folder, file_type, **sizes):
    random_model(num_attention_heads=4, **sizes).config.save_pretrained(folder)
    overrides = {"quantization_config": {"file_type": file_type}}
    blueprint = plan(folder, load_format="dummy", quantization="gguf", hf_overrides=overrides)
    return {
        module.name: spec.load(module.whole, blueprint.target)
        for module, spec in blueprint.skeleton.specs.items()
    }


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_random_weights_have_the_size_of_trained_ones(name, tmp_path):
    weights = dummy_weights(
        tmp_path, name.lower(), hidden_size=256, intermediate_size=256, num_hidden_layers=1
    )
    for weight in weights.values():
        assert weight.parts[0].block_type.name == name
        assert 0.004 < weight.dequantize().std() < 0.03


def test_random_weights_mix_types_as_llama_quantize_does(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 96, "num_hidden_layers": 8}
    draft, _ = draft_sample(tmp_path, ["F32"], random_model(num_attention_heads=4, **sizes))
    llama_cpp.run("llama-quantize", draft.save(tmp_path / "a.gguf"), tmp_path / "b.gguf", "Q4_K_M", 1)
    theirs = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(tmp_path / "b.gguf").tensors}
    for name, weight in dummy_weights(tmp_path / "config", "Q4_K_M", **sizes).items():
        assert weight.parts[0].block_type.name == theirs[place_in_file(f"{name}.weight", "llama")[0]], name
    with pytest.raises(UnsupportedError, match="no GGUF file_type 'Q9'"):
        dummy_weights(tmp_path / "config", "Q9")
