"""Every family, converted and quantized by llama.cpp's own tools, against transformers."""

import pytest

from engine.testing import Sample, random_model
from engine.testing.samples import load_reference
from tests.formats.helpers import assert_logits_match
from tests.gguf_files.converting import convert, quantize, sample_of, save_for_converter
from tests.gguf_files.helpers import plan
from tests.lora.helpers import assert_mixed_batch_matches, open_with_lora, tuned
from tests.support.families import FAMILIES, WINDOW, as_published, family_config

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
# The family, changes to its config, and the converter's flags.
VARIANTS = {
    **{family: (family, {}, ()) for family in FAMILIES},
    "fused llama": ("llama", {"attention_bias": True}, ["--fuse-qkv"]),
    "fused qwen3_moe": ("qwen3_moe", {}, ["--fuse-qkv"]),
    "gemma2 27B": ("gemma2", _TINY_27B | {"num_hidden_layers": 46}, ()),
    "gemma3 27B": ("gemma3_text", _TINY_27B | {"num_hidden_layers": 62}, ()),
    "yarn with an amplitude": ("qwen3", {"rope_parameters": _YARN | {"attention_factor": 1.5}}, ()),
    "windowed mistral": ("mistral", {"sliding_window": WINDOW}, ()),
}
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 32}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Each variant's folder, which also holds F32.gguf."""
    folders, jobs = {}, []
    for name, (family, changes, flags) in VARIANTS.items():
        folder = folders[name] = tmp_path_factory.mktemp(family)
        config = family_config(family, HEAD_SIZE) | SIZES | as_published(family, HEAD_SIZE) | changes
        save_for_converter(random_model(family, **config), folder)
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


@pytest.mark.parametrize("family", ["llama", "gemma2", "mixtral", "phi3", "qwen3_moe"])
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
