"""The spellings and variants of FP8 checkpoints, and what is refused."""

import json
from functools import partial

import pytest
import torch

from engine import CheckpointError, UnsupportedError
from engine.plugin import Shard, fp8
from engine.testing import Packed, random_model
from engine.testing.subject import Place, Subject
from tests.formats.fp8_samples import (
    dense_sample_for_fp8,
    fp8_sample,
    merged_fp8_sample,
    pack_blocks,
    pack_channels,
    sample_of,
)
from tests.formats.helpers import (
    EAGER,
    amend,
    assert_logits_match,
    assert_weights_equal,
    one_layer,
    packed_in_dummy,
    subject_of,
)
from tests.formats.samples import model_of
from tests.support.configs import plan_of
from tests.support.tensors import change_tensors

ONE = torch.tensor(0.5)
ATTENTION, UP = "model.layers.0.self_attn", "model.layers.0.mlp.up_proj"


def respelled(pack, reshape=lambda scales: scales):
    """With the scales as `weight_scale`."""

    def pack_anew(matrix):
        packed = pack(matrix)
        scales = packed.tensors.pop("weight_scale_inv")
        return Packed(packed.tensors | {"weight_scale": reshape(scales)}, packed.matrix)

    return pack_anew


def blocks(*block, **options):
    return partial(pack_blocks, block=block or None, **options)


# How matrices are stored, and the config's entries.
VARIANTS = {
    "Qwen": (blocks(128, 128, scale_type=torch.bfloat16), {"weight_block_size": [128, 128], "fmt": "e4m3"}),
    "no block stated": (blocks(128, 128), {"quant_method": "FP8", "activation_scheme": "Dynamic"}),
    "odd blocks": (blocks(24, 96), {"weight_block_size": [24, 96]}),
    "ue8m0": (blocks(32, 32, scale_type=torch.float8_e8m0fnu), {"weight_block_size": [32, 32]}),
    "MXFP8": (blocks(1, 32, scale_type=torch.uint8), {"weight_block_size": [1, 32]}),
    "Mistral": (blocks(activation_scale=ONE), {"weight_block_size": None, "activation_scheme": "static"}),
    "AutoFP8": (respelled(blocks(input_scale=ONE)), {"activation_scheme": "static", "ignored_layers": []}),
    "FBGEMM": (pack_channels, {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}),
    "ModelOpt": (
        respelled(blocks(input_scale=ONE[None], k_scale=ONE), lambda scale: scale[None]),
        {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head"]},
    ),
    "ModelOpt's blocks": (
        respelled(blocks(128, 128), lambda scales: scales[:, None, :, None]),
        {"quant_method": "modelopt", "quant_algo": "fp8_pb_wo"},
    ),
}


@pytest.fixture(scope="module")
def model():
    return one_layer(intermediate_size=300)


@pytest.fixture(scope="module")
def sample(model, tmp_path_factory):
    return fp8_sample(tmp_path_factory.mktemp("fp8"), model)


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_and_their_shards_dequantize_as_their_makers_do(variant, model, tmp_path, monkeypatch):
    monkeypatch.setattr(fp8, "_PIECE_VALUES", 5000)
    pack, entries = VARIANTS[variant]
    sample = sample_of(tmp_path, pack, {"quant_method": "fp8"} | entries, model)
    assert len(assert_weights_equal("fp8", sample)) == 7
    subject = subject_of("fp8", sample)
    (down,) = (module for module in subject.specs if module.name.endswith("down_proj"))
    for shard in Shard(range(16, 96), range(64, 300)), Shard(range(5, 37), range(128, 224)):
        assert subject.load(down, shard).dequantize().equal(subject.matrix(down, shard))


def test_a_float16_model_is_never_multiplied_in_bfloat16(sample, monkeypatch):
    monkeypatch.setattr("engine.kernels.cpu.fp8.MULTIPLIES_BFLOAT16", True)
    errors = {}
    for dtype in "float16", "bfloat16":
        subject = Subject("fp8", sample, Place("cpu", "numba", dtype))
        module = next(iter(subject.specs))
        x = subject.inputs(100, module.columns)
        expected = x @ subject_of("fp8", sample).matrix(module).T
        errors[dtype] = (subject.load(module).apply(x) - expected).norm() / expected.norm()
    assert errors["float16"] < 1e-5 < 1e-3 < errors["bfloat16"] < 1e-2


def test_projections_with_scales_of_their_own_join_exactly(model, tmp_path):
    subject = subject_of("fp8", fp8_sample(tmp_path, model, block=None))
    modules = list(subject.specs)[:3]
    q, k, v = map(subject.load, modules)
    assert len({float(each.tensors["scales"][0]) for each in (q, k, v)}) == 3
    assert q.join([k, v]).dequantize().equal(torch.cat(list(map(subject.matrix, modules))))


def test_scales_for_an_fp8_cache_are_ignored(model, tmp_path):
    sample = fp8_sample(tmp_path, model, block=None)
    scales = {f"{ATTENTION}.{name}": ONE.clone() for name in ("k_scale", "kv_scale", "v_proj.output_scale")}
    change_tensors(sample.model, lambda tensors: tensors | scales)
    assert_logits_match(sample, **EAGER)


def test_modelopt_with_its_own_file_alone(model, tmp_path):
    def state(algorithm):
        entries = {"quant_algo": algorithm, "kv_cache_quant_algo": None, "exclude_modules": ["*.mlp*"]}
        (sample.model / "hf_quant_config.json").write_text(json.dumps({"quantization": entries}))

    sample = sample_of(tmp_path, respelled(blocks()), None, model, lambda name: "attn" in name)
    state("FP8")
    assert assert_weights_equal("fp8", sample) == packed_in_dummy("fp8", sample)
    assert plan_of(sample.model, quantization="fp8").formats == plan_of(sample.model).formats
    state("NVFP4")
    with pytest.raises(UnsupportedError, match=r"variant of fp8 .* quant_algo: "):
        plan_of(sample.model)


def test_a_packed_embedding_that_is_also_the_head(tmp_path):
    model = one_layer(tie_word_embeddings=True, hidden_size=108)
    assert_logits_match(fp8_sample(tmp_path, model, is_chosen=lambda name: True))


@pytest.mark.parametrize("block", [(128, 64), None], ids=str)
def test_merged_experts_whose_blocks_ignore_the_seam(block, tmp_path):
    model = model_of("qwen3_moe", num_hidden_layers=2, moe_intermediate_size=96)
    sample = merged_fp8_sample(tmp_path, model, block)
    assert any(name.endswith("experts.1.up_proj") for name in assert_weights_equal("fp8", sample))


def test_a_multimodal_qwen3_5_with_experts(device, tmp_path):
    sample = fp8_sample(tmp_path, model_of("qwen3_5_moe"), (128, 128), torch.bfloat16)
    assert_logits_match(sample, device=device, max_num_seqs=4, max_num_batched_tokens=32)


def test_random_weights_leave_dense_what_the_config_lists(tmp_path):
    def is_chosen(name):
        return name.endswith("_proj") and not name.endswith(("k_proj", "layers.1.mlp.up_proj"))

    listed = ["lm_head", "k_proj", "model.layers.0.mlp.gate", "model.language_model.layers.1.mlp.up_proj"]
    config = {"quant_method": "fp8", "modules_to_not_convert": listed}
    sample = sample_of(tmp_path, blocks(), config, random_model(), is_chosen)
    assert packed_in_dummy("fp8", sample) == assert_weights_equal("fp8", sample)
    assert plan_of(sample.model, quantization="fp8").formats == plan_of(sample.model).formats


@pytest.mark.parametrize("entries", [{}, {"weight_block_size": [32, 32]}], ids=str)
def test_random_weights_are_of_the_size_of_dense_ones(entries, sample):
    options = {"model": sample.reference, "load_format": "dummy", "quantization": "fp8", **amend(**entries)}
    blueprint = subject_of("fp8", sample).plan(**options)
    matrices = {
        spec.format.name: spec.load(module.whole, blueprint.target).dequantize()
        for module, spec in blueprint.skeleton.specs.items()
    }
    assert 0.7 < matrices["fp8"].std() / matrices["dense"].std() < 1.3


def test_quantizing_on_load_rounds_as_compressed_tensors_does(tmp_path):
    model = one_layer()
    model.get_submodule(UP).weight.data[3] = 0
    assert len(assert_weights_equal("fp8", dense_sample_for_fp8(tmp_path, model))) == 7


@pytest.mark.parametrize(
    "entries",
    [{"fmt": "e5m2"}, {"expert_dtype": "fp4"}, {"weight_block_size": [128]}, {"activation_scheme": "other"}],
    ids=str,
)
def test_other_variants_are_refused_by_name(entries, sample, no_weights_read):
    with pytest.raises(UnsupportedError, match=f"variant of fp8 .* {next(iter(entries))}"):
        plan_of(sample.model, **amend(**entries))


def test_blocks_that_are_too_narrow_or_not_those_stored(sample, no_weights_read):
    with pytest.raises(UnsupportedError, match="blocks of 16 columns"):
        plan_of(sample.model, **amend(weight_block_size=[32, 16]))
    with pytest.raises(CheckpointError, match=r"q_proj.weight_scale_inv .* calls for \[2, 2\]"):
        plan_of(sample.model, **amend(weight_block_size=[64, 64]))


def test_the_other_8_bit_float_is_refused(model, tmp_path):
    sample, name = fp8_sample(tmp_path, model), f"{UP}.weight"
    change_tensors(sample.model, lambda tensors: tensors | {name: tensors[name].view(torch.float8_e5m2)})
    with pytest.raises(CheckpointError, match=f"{name} .*e5m2, but .*e4m3fn"):
        plan_of(sample.model)


@pytest.mark.parametrize(
    "damage", [torch.reciprocal, lambda scales: scales * torch.nan], ids=["inverse", "NaN"]
)
def test_scales_that_cannot_be_right_end_the_load(damage, model, tmp_path):
    sample, name = fp8_sample(tmp_path, model), f"{UP}.weight_scale_inv"
    change_tensors(sample.model, lambda tensors: tensors | {name: damage(tensors[name])})
    with pytest.raises(CheckpointError, match=f"{UP} has an FP8 scale of"):
        assert_weights_equal("fp8", sample)
