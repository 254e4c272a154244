"""Every family, converted and quantized by llama.cpp's own tools, against transformers."""

import gguf
import numpy as np
import pytest
import torch

from engine import CheckpointError, UnsupportedError
from engine.testing import Sample, random_model
from engine.testing.samples import load_reference
from engine_gguf.spec import TiledSpec
from tests.formats.helpers import assert_logits_match
from tests.gguf_files.converting import convert, quantize, sample_of, save_for_converter
from tests.gguf_files.helpers import plan
from tests.gguf_files.writing import Draft
from tests.lora.helpers import assert_mixed_batch_matches, open_with_lora, tuned
from tests.support.families import FAMILIES, WINDOW, as_published, family_config
from tests.support.ggml import random_blocks
from tests.support.tensors import change_tensors

HEAD_SIZE = 64
# K types need rows of 256, and the others get llama-quantize's fallbacks.
SIZES = {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 288}
_TINY_27B = {
    "hidden_size": 48,
    "intermediate_size": 8,
    "head_dim": 8,
    "query_pre_attn_scalar": 12,
    "layer_types": None,
}
_YARN = family_config("qwen3")["rope_parameters"] | {"beta_fast": 8.0, "truncate": False}
# Two value heads fill a block of a K type, so two ranks must take four groups and two.
_PUBLISHED_HEADS = {"linear_num_key_heads": 6, "linear_num_value_heads": 12, "linear_value_head_dim": 128}
# The family, changes to its config, and the converter's flags.
VARIANTS = {
    **{family: (family, {}, ()) for family in FAMILIES},
    "fused llama": ("llama", {"attention_bias": True}, ["--fuse-qkv"]),
    "fused qwen3_moe": ("qwen3_moe", {}, ["--fuse-qkv"]),
    "fused gemma4": ("gemma4_text", {}, ["--fuse-qkv"]),
    "fused qwen3_5_moe": ("qwen3_5_moe", {}, ["--fuse-qkv", "--fuse-gate-up-exps"]),
    "drafting qwen3_5": ("qwen3_5", _PUBLISHED_HEADS | {"num_attention_heads": 8}, ()),
    "gemma2 27B": ("gemma2", _TINY_27B | {"num_hidden_layers": 46}, ()),
    "gemma3 27B": ("gemma3_text", _TINY_27B | {"num_hidden_layers": 62}, ()),
    "yarn with an amplitude": ("qwen3", {"rope_parameters": _YARN | {"attention_factor": 1.5}}, ()),
    "windowed mistral": ("mistral", {"sliding_window": WINDOW}, ()),
}
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 32}


def with_drafting_layer(tensors):
    """Published checkpoints have one, and transformers ignores it."""
    layer = {
        name.partition("layers.1.")[2]: each.clone() for name, each in tensors.items() if "layers.1." in name
    }
    extra = {f"mtp.layers.0.{name}": each for name, each in layer.items()}
    return tensors | extra | {"mtp.fc.weight": torch.ones(256, 512), "mtp.norm.weight": torch.ones(256)}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Each variant's folder, which also holds F32.gguf."""
    folders, jobs = {}, []
    for name, (family, changes, flags) in VARIANTS.items():
        folder = folders[name] = tmp_path_factory.mktemp(family)
        config = family_config(family, HEAD_SIZE) | SIZES | as_published(family, HEAD_SIZE) | changes
        save_for_converter(random_model(family, **config), folder)
        if name.startswith("drafting"):
            change_tensors(folder, with_drafting_layer)
        jobs.append([folder, "--outtype", "f32", "--outfile", folder / "F32.gguf", *flags])
    convert(*jobs)
    return folders


@pytest.mark.parametrize("name", [name for name in VARIANTS if name != "windowed mistral"])
def test_a_converted_model_matches_its_source(name, converted):
    """Prompts run past the windows, and past the original context of each kind of RoPE scaling."""
    assert_logits_match(Sample(converted[name] / "F32.gguf", converted[name]), **SMALL)


def test_a_window_that_the_converter_drops_can_be_put_back(converted):
    folder, overrides = converted["windowed mistral"], {"model_type": "mistral", "sliding_window": WINDOW}
    assert_logits_match(Sample(folder / "F32.gguf", folder), hf_overrides=overrides, **SMALL)


@pytest.mark.parametrize(
    "family", ["llama", "gemma2", "mixtral", "phi3", "qwen3_moe", "gemma4", "qwen3_5_moe", "drafting qwen3_5"]
)
def test_q4_k_m(family, converted, device):
    sample = sample_of(quantize(converted[family] / "F32.gguf", "Q4_K_M"), converted[family])
    formats = assert_logits_match(sample, device=device, **SMALL).formats
    assert formats["dense"] < formats["gguf"] / 10


@pytest.mark.parametrize("file_type", ["Q2_K", "Q3_K_M", "Q5_K_M", "IQ4_XS", "IQ3_M", "MXFP4_MOE", "TQ1_0"])
def test_other_recipes(file_type, converted):
    source = converted["qwen3_moe" if "MOE" in file_type else "llama"]
    path = quantize(source / "F32.gguf", file_type)
    assert_logits_match(sample_of(path, source), **SMALL)
    assert plan(path).plan.weight_bytes < 1.05 * path.stat().st_size


def test_a_peft_adapter_on_q_and_k(converted, tmp_path, device):
    """The file has their rows in another order, and fewer heads in k than in q."""
    sample = sample_of(quantize(converted["llama"] / "F32.gguf", "Q8_0"), converted["llama"])
    base, config = load_reference(sample.reference), {"target_modules": ["q_proj", "k_proj"]}
    adapters = (
        tuned(tmp_path / "plain", base, **config),
        tuned(tmp_path / "dora", base, use_dora=True, **config),
    )
    with open_with_lora(sample.model, device=device, **SMALL) as llm:
        assert_mixed_batch_matches(llm, base, *adapters)


def test_value_heads_that_share_blocks(converted, tmp_path, device):
    """out_proj's columns cannot be put back in order, but adapters and shards must not notice."""
    source = converted["drafting qwen3_5"]
    sample = sample_of(quantize(source / "F32.gguf", "Q4_K_M"), source)
    base = load_reference(sample.reference)
    adapter = tuned(tmp_path, base, target_modules=["in_proj_qkv", "in_proj_a", "out_proj"], use_dora=True)
    options = {
        "device": "cpu" if device == "cpu" else "cuda:0,0",
        "tensor_parallel_size": 2,
        "cpu_offload_gb": 1,
        **SMALL,
    }
    assert any(isinstance(spec, TiledSpec) for spec in plan(sample.model).skeleton.specs.values())
    with open_with_lora(sample.model, **options) as llm:
        assert_mixed_batch_matches(llm, base, adapter)


def draft_of(path):
    reader = gguf.GGUFReader(path)
    architecture = reader.fields["general.architecture"].contents()
    metadata = {key: field.contents() for key, field in reader.fields.items() if key.startswith(architecture)}
    return Draft(architecture, metadata, {each.name: (np.array(each.data), "F32") for each in reader.tensors})


def test_gemma_4s_gains_for_experts_within_nvfp4s_scales(converted, tmp_path):
    source = converted["gemma4"]
    draft, model = draft_of(source / "F32.gguf"), load_reference(source)
    for number, layer in enumerate(model.model.language_model.layers):
        matrices, stem = layer.experts.down_proj.data, f"blk.{number}.ffn_down_exps"
        blocks, values = random_blocks("NVFP4", *matrices.flatten(0, 1).shape, number, spread=64)
        matrices.copy_(values.view_as(matrices) / 64)
        draft.tensors[f"{stem}.weight"] = np.asarray(blocks).reshape(*matrices.shape[:2], -1), "NVFP4"
        draft.tensors[f"{stem}.scale"][0][:] /= 64
    model.save_pretrained(tmp_path)
    assert_logits_match(Sample(draft.save(tmp_path / "model.gguf"), tmp_path), kernels="torch", **SMALL)


def test_gemma_4s_full_layers_take_a_linear_scaling(converted, tmp_path):
    draft = draft_of(converted["gemma4"] / "F32.gguf")
    draft.metadata["gemma4.rope.scaling.factor"] = 4.0
    rope = plan(draft.save(tmp_path / "model.gguf")).checkpoint.config.rope_parameters
    assert (rope["full_attention"]["factor"], rope["sliding_attention"].get("factor")) == (4, None)


@pytest.mark.parametrize(
    ("family", "key", "value", "message"),
    [
        ("gemma4", "attention.head_count_kv", [2, 1], "2 values in gemma4.attention.head_count_kv, for 5"),
        ("gemma4", "attention.sliding_window_pattern", 6, "damaged or not supported"),
        ("gemma4", "attention.key_length_swa", None, "lacks gemma4.attention.key_length_swa"),
        ("gemma4", "rope.scaling.type", "yarn", "without YaRN"),
        ("gemma4", "rope_freqs.weight", np.full(64, 2, np.float32), "not that of a proportional RoPE"),
        (
            "gemma4",
            "blk.1.layer_output_scale.weight",
            None,
            "layer_scalar.*is blk.1.layer_output_scale.weight",
        ),
        ("gemma2", "rope.freq_base_swa", 5.0, "gemma2.rope.freq_base_swa"),
        ("gemma3_text", "attention.sliding_window_pattern", [True], "1 values in gemma3.attention.sliding"),
        ("qwen3_5", "attention.recurrent_layers", False, "does not account for|does not divide"),
        ("qwen3_5", "blk.2.ssm_a", None, "A_log.*is blk.2.ssm_a"),
        ("qwen3_5", "blk.2.ssm_out.weight", None, "out_proj.*is blk.2.ssm_out.weight"),
        ("qwen3_5", "ssm.time_step_rank", 8, "does not divide into the model's heads"),
        ("qwen3_5", "nextn_predict_layers", 4, "no layers but those that draft"),
        ("llama", "nextn_predict_layers", 1, "damaged or not supported"),
    ],
)
def test_damaged_files(family, key, value, message, converted, tmp_path):
    draft = draft_of(converted[family] / "F32.gguf")
    is_tensor = key in draft.tensors
    entries, key = (draft.tensors, key) if is_tensor else (draft.metadata, f"{draft.architecture}.{key}")
    entries[key] = (value, "F32") if is_tensor else value
    if value is None:
        del entries[key]
    with pytest.raises((CheckpointError, UnsupportedError), match=message):
        plan(draft.save(tmp_path / "model.gguf"))
