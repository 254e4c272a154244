"""4-bit checkpoints of bitsandbytes, and quantizing on load, against its own code and transformers."""

import json
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from engine.errors import CheckpointError, OptionError, UnsupportedError
from engine.loading.core_plugin import create_host
from engine.loading.pipeline import load_model
from engine.loading.planner import draw_up
from engine.plugin import Shard, Target
from engine.testing import FormatSuite, Packed, Sample, random_model, write_sample
from engine.testing.adapters import read_adapter
from engine_bitsandbytes import spec
from engine_bitsandbytes.quantizer import Quantizer, find_scales
from tests.formats.bnb import bitsandbytes, bitsandbytes_sample, pack_bitsandbytes
from tests.formats.helpers import assert_logits_match, assert_weights_equal, subject_of
from tests.formats.samples import is_projection, model_of
from tests.formats.test_load_memory import LAYERS, MODELS, SIZES, LiveBytes
from tests.lora.helpers import assert_mixed_batch_matches, run, tuned
from tests.offload.helpers import open_guarded, plan_of
from tests.support.families import tiny_family
from tests.support.reference import largest_error, reference_logprobs
from tests.support.tiny import random_prompts

NAME = "bitsandbytes"
UP = "model.layers.0.mlp.up_proj"
STATE = f"{UP}.weight.quant_state.bitsandbytes__nf4"


class TestNf4(FormatSuite):
    """Blocks run on from one row into the next, except in the attention's output."""

    format_name = NAME

    @classmethod
    def make_sample(cls, folder):
        return bitsandbytes_sample(folder, model_of("qwen2", num_hidden_layers=2))


def quantized_on_load(folder, double_quant):
    def pack(name, matrix):
        if is_projection(name):
            # Both 16-bit types hold these values, so each dtype gives the same codes.
            matrix = matrix.bfloat16().half().float()
            return Packed({"weight": matrix}, pack_bitsandbytes(matrix, double_quant=double_quant).matrix)
        return None

    return replace(
        write_sample(folder, pack), options={"quantization": NAME, "bnb_4bit_use_double_quant": double_quant}
    )


@pytest.mark.gpu
class TestQuantizedOnLoad(FormatSuite):
    format_name = NAME

    @classmethod
    def make_sample(cls, folder):
        # The reference is packed on the CPU, where bitsandbytes would round the scales differently.
        return quantized_on_load(folder, double_quant=False)


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return bitsandbytes_sample(tmp_path_factory.mktemp("nf4"))


def changed(sample, folder, edit=lambda tensors: None, **entries):
    tensors = load_file(sample.model / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((sample.model / "config.json").read_bytes())
    config["quantization_config"] |= entries
    config["quantization_config"] = {k: v for k, v in config["quantization_config"].items() if v is not None}
    (folder / "config.json").write_text(json.dumps(config))
    return Sample(folder, sample.reference)


@pytest.mark.parametrize(
    "variant",
    [
        {"double_quant": False, "storage": torch.bfloat16},
        {"quant_type": "fp4", "block_size": 32, "storage": torch.float32},
        {"block_size": 1024},
    ],
    ids=str,
)
def test_variants_dequantize_to_the_last_bit(variant, tmp_path, monkeypatch):
    monkeypatch.setitem(spec._WEIGHTS_AT_ONCE, "cpu", 5000)
    assert len(assert_weights_equal(NAME, bitsandbytes_sample(tmp_path, **variant))) == 14


def test_quantized_experts_and_routers_beside_dense_blocks(tmp_path):
    """Unsloth leaves some blocks dense. The tensors tell which, whatever the config's list says."""

    def is_chosen(name):
        return name.endswith(("_proj", ".w1", ".w2", ".w3", ".gate")) and "1.self_attn" not in name

    sample = bitsandbytes_sample(tmp_path, model_of("mixtral"), is_chosen, quant_type="fp4")
    assert set(assert_logits_match(sample).formats) == {NAME, "dense"}


@pytest.mark.parametrize("method", [NAME, None])
def test_int8_is_refused_with_the_way_out(sample, tmp_path, method):
    def to_int8(tensors):
        tensors[f"{UP}.SCB"] = torch.ones(160)

    int8 = changed(sample, tmp_path, to_int8, quant_method=method, load_in_4bit=False, load_in_8bit=True)
    with pytest.raises(UnsupportedError, match=r"load_in_8bit.*LLM\.int8.*quantization='bitsandbytes'"):
        plan_of(int8.model)


def test_rows_of_odd_length_are_refused_by_name(tiny):
    with pytest.raises(UnsupportedError, match=r"multiple of 32 inputs.*down_proj.* has 136"):
        plan_of(tiny.path, quantization=NAME)


@pytest.mark.parametrize(
    ("entries", "problem"),
    [
        (b"{", "is not a JSON object"),
        (b"\xff[]", "is not a JSON object"),
        ({"shape": [96, 160]}, "gives shape"),
        ({"blocksize": 128}, "gives blocksize"),
        ({"quant_type": "fp4"}, "gives quant_type"),
        ({"nested_blocksize": None}, "gives nested_blocksize"),
        ({"nested_offset": float("nan")}, "has no finite nested_offset"),
        ({"nested_offset": "0"}, "has no finite nested_offset"),
    ],
    ids=str,
)
def test_a_state_that_does_not_fit_is_named(sample, tmp_path, entries, problem):
    def edit(tensors):
        text = entries
        if isinstance(entries, dict):
            text = json.dumps(json.loads(bytes(tensors[STATE].tolist())) | entries).encode()
        tensors[STATE] = torch.tensor(list(text), dtype=torch.uint8)

    with pytest.raises(CheckpointError, match=f"{STATE} of .* {problem}"):
        assert_weights_equal(NAME, changed(sample, tmp_path, edit))


def test_another_table_is_refused(sample, tmp_path):
    other = changed(sample, tmp_path, lambda tensors: tensors[f"{UP}.weight.quant_map"].neg_())
    with pytest.raises(CheckpointError, match=r"quant_map of .* is not the table of nf4"):
        assert_weights_equal(NAME, other)


def test_dummy_weights_follow_the_list_of_dense_modules(sample, tmp_path):
    skipped = changed(sample, tmp_path, llm_int8_skip_modules=["model.layers.1", "mlp", "q"])
    subject = subject_of(NAME, replace(skipped, options={"load_format": "dummy"}))
    assert {module.name for module in subject.specs} == {f"model.layers.0.self_attn.{x}_proj" for x in "qkvo"}


def test_load_format_may_name_the_format(sample):
    for model in sample.model, sample.reference:
        assert NAME in plan_of(model, load_format="BitsAndBytes").formats
    with pytest.raises(OptionError, match="load_format 'bitsandbytes'"):
        plan_of(sample.reference, load_format=NAME, quantization="awq")


def check_quantizer(matrix, quant_type, is_nested):
    functional = bitsandbytes().functional
    codes, state = functional.quantize_4bit(matrix, compress_statistics=is_nested, quant_type=quant_type)
    quantizer = Quantizer.of(Target(matrix.device, matrix.dtype, matrix.dtype, "triton"))
    scales = find_scales(matrix)
    assert quantizer.find_codes(matrix, scales, quant_type).equal(codes.flatten())
    if is_nested:
        scales = quantizer.round_scales(scales)
        state.absmax = functional.dequantize_blockwise(state.absmax, state.state2) + state.offset
    assert scales.equal(state.absmax)


@given(
    st.integers(1, 700),
    st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    st.sampled_from(["nf4", "fp4"]),
    st.booleans(),
    st.integers(-20, 8),
)
def test_the_quantizer_gives_the_same_bits(rows, dtype, quant_type, is_nested, exponent):
    matrix = torch.randn(rows, 96, generator=torch.Generator().manual_seed(rows)) * 2.0**exponent
    matrix[0, :64] = 0
    check_quantizer(matrix.to(dtype), quant_type, is_nested)


@pytest.mark.gpu
@pytest.mark.parametrize("quant_type", ["nf4", "fp4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_the_quantizer_gives_the_bits_of_the_cuda_library(dtype, quant_type):
    """Large enough to meet the rarest close calls."""
    matrix = torch.randn(20_001, 4128, device="cuda", generator=torch.Generator("cuda").manual_seed(0)) / 50
    matrix[7] = 0
    check_quantizer(matrix.to(dtype), quant_type, is_nested=True)


def test_shards_are_rounded_as_the_whole_is(tmp_path, monkeypatch):
    monkeypatch.setitem(spec._WEIGHTS_AT_ONCE, "cpu", 1000)
    sample = quantized_on_load(tmp_path, double_quant=True)
    assert_weights_equal(NAME, sample)
    subject = subject_of(NAME, sample)
    module, shard = (
        next(each for each in subject.specs if each.name == UP),
        Shard(range(33, 71), range(32, 96)),
    )
    assert subject.load(module, shard).dequantize().equal(subject.matrix(module, shard))


def test_a_weight_that_overflows_the_dtype_is_named(tmp_path):
    model = random_model()
    model.get_submodule(UP).weight.data[5, 5] = 1e5
    model.save_pretrained(tmp_path)
    blueprint = draw_up(
        create_host(), {"model": tmp_path, "quantization": NAME, "dtype": "half", "device": "cpu"}
    )
    with pytest.raises(CheckpointError, match=rf"{UP}\.weight of .* not finite in torch\.float16"):
        load_model(blueprint, None)


def load_in_4_bits(path, device="cpu", dtype=torch.float32):
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    bitsandbytes()
    model = AutoModelForCausalLM.from_pretrained(
        path, quantization_config=config, dtype=dtype, device_map=device, attn_implementation="eager"
    )
    for module in model.modules():
        # Otherwise some processors would repack the weights, and compute in bfloat16.
        module.support_avx512bf16_for_cpu = False
    return model


@pytest.mark.parametrize("family", ["gemma4", "qwen3_5_moe"])
def test_quantizing_on_load_gives_what_transformers_saves(family, tmp_path, caplog):
    dense, saved = tmp_path / "dense", tmp_path / "saved"
    model_of(family).save_pretrained(dense)
    load_in_4_bits(dense).save_pretrained(saved)
    theirs, ours, with_experts = (
        subject_of(
            NAME, Sample(path, dense, {"quantization": NAME, "bnb_4bit_quantize_experts": has_experts})
        )
        for path, has_experts in ((saved, False), (dense, False), (dense, True))
    )
    assert ours.specs.keys() == theirs.specs.keys()
    assert all(ours.load(each).dequantize().equal(theirs.load(each).dequantize()) for each in theirs.specs)
    assert caplog.text.count("bnb_4bit_quantize_experts=True") == 1
    experts = {module for module in ours.blueprint.skeleton.specs if module.expert is not None}
    assert with_experts.specs.keys() - ours.specs.keys() == experts != set()


def test_quantizing_takes_less_than_a_layer_more(device, tmp_path, monkeypatch):
    # These layers are some 60 times smaller than a real model's, and so are the pieces.
    monkeypatch.setitem(spec._WEIGHTS_AT_ONCE, device, 1 << 15)
    random_model(**SIZES | MODELS["llama"], num_hidden_layers=LAYERS).bfloat16().save_pretrained(tmp_path)
    blueprint = draw_up(create_host(), {"model": tmp_path, "device": device, "quantization": NAME})
    with LiveBytes() as memory:
        load_model(blueprint, None)
    assert 0 <= memory.peak - blueprint.plan.weight_bytes < blueprint.plan.formats[NAME] / LAYERS


def test_a_qlora_adapter_on_gemma_2_with_the_options_of_a_16_gb_card(device, tmp_path):
    sizes = {"intermediate_size": 192, "hidden_size": 128, "num_attention_heads": 4}
    tiny = tiny_family(
        tmp_path / "base", "gemma2", 32, stored_dtype=torch.bfloat16, max_position_embeddings=4096, **sizes
    )
    base = load_in_4_bits(tiny.path, device)
    adapter, (prompt,) = tuned(tmp_path / "adapter", base, r=64, lora_alpha=64), random_prompts(70)
    options = {
        "tensor_parallel_size": 1,
        "dtype": "bfloat16",
        "enforce_eager": True,
        "max_model_len": 3201,
        "enable_prefix_caching": True,
        "gpu_memory_utilization": 0.9,
        "cpu_offload_gb": 8,
        "swap_space": 0,
        "enable_lora": True,
        "max_lora_rank": 64,
        "quantization": "bitsandbytes",
        "load_format": "bitsandbytes",
        "num_gpu_blocks_override": 256,
    }
    with open_guarded(tiny.path, device, **options | {"dtype": "float32"}) as llm:
        assert_mixed_batch_matches(llm, base, adapter, prompts=[prompt])
    assert llm.plan.offloaded_bytes >= llm.plan.formats[NAME]

    with open_guarded(tiny.path, device, **options) as llm:
        (output,) = run(llm, [prompt], [adapter.request])
    rounded = read_adapter(adapter.folder, load_in_4_bits(tiny.path, device, torch.bfloat16))
    theirs, exact = (
        reference_logprobs(each, prompt, output.outputs[0].token_ids) for each in (rounded, adapter.model)
    )
    assert largest_error(adapter.model, output) < 2 * (theirs - exact).abs().max()
