import copy
import itertools
from dataclasses import replace

import pytest
import torch

from engine import CheckpointError, UnsupportedError
from engine.plugin import Shard
from engine.testing import Sample, write_sample
from engine_compressed_tensors.config import CompressedTensorsConfig
from tests.formats.helpers import (
    EAGER,
    amend,
    assert_logits_match,
    assert_weights_equal,
    one_layer,
    packed_in_dummy,
    subject_of,
)
from tests.formats.makers import compressed_tensors, pack_compressed
from tests.formats.samples import W4A16, compressed_config, compressed_sample, is_projection, model_of
from tests.support.configs import plan_of, rewrite_config
from tests.support.tensors import change_tensors

NAME = "compressed-tensors"
W8A16 = {"num_bits": 8, "strategy": "channel"}
FP8 = {"type": "float", "num_bits": 8, "strategy": "channel"}
ASYMMETRIC = {"symmetric": False}


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return compressed_sample(tmp_path_factory.mktemp("compressed"), one_layer())


@pytest.mark.parametrize(
    ("storage", "weights"),
    [
        ("pack-quantized", W4A16 | {"actorder": "weight"}),
        ("pack-quantized", W4A16 | ASYMMETRIC | {"actorder": "group", "group_size": 16}),
        ("pack-quantized", W4A16 | ASYMMETRIC | {"num_bits": 3}),
        ("pack-quantized", {"num_bits": 2, "group_size": 16}),
        ("pack-quantized", {"num_bits": 4, "group_size": -1}),
        ("pack-quantized", {"num_bits": 4} | ASYMMETRIC),
        ("pack-quantized", W8A16),
        ("pack-quantized", W8A16 | ASYMMETRIC),
        ("int-quantized", W8A16),
        ("int-quantized", {"strategy": "tensor"}),
        ("naive-quantized", W4A16 | ASYMMETRIC),
        ("float-quantized", FP8),
        ("float-quantized", FP8 | {"strategy": "block", "block_structure": "64x64"}),
        ("naive-quantized", FP8 | {"strategy": "tensor"}),
    ],
    ids=str,
)
def test_weights_equal_the_librarys(storage, weights, tmp_path):
    sample = compressed_sample(tmp_path, one_layer(), storage=storage, weights=weights)
    assert packed_in_dummy(NAME, sample) == assert_weights_equal(NAME, sample)
    subject = subject_of(NAME, sample)
    module, spec = list(subject.specs.items())[-1]
    shard = Shard(range(7, 61), range(spec.granularity[1], module.columns))
    assert subject.load(module, shard).dequantize().equal(subject.matrix(module, shard))


def test_several_groups_experts_and_a_packed_head_and_embedding(device, tmp_path):
    by_16 = W4A16 | ASYMMETRIC | {"group_size": 16}
    config = compressed_config(
        (["Linear"], W4A16),
        ([r"re:.*\.(q|v)_proj$", "lm_head", "Embedding"], W8A16),
        (["model.layers.0.self_attn.q_proj"], FP8),
        # transformers' name for them, which the files do not use.
        ([r"re:.*mlp\.experts\.2\."], by_16),
        storage="mixed-precision",
    )
    config["ignore"] = [r"re:.*1\.self_attn\.o_proj"]

    def pack(name, matrix):
        if name.endswith((".gate", "layers.1.self_attn.o_proj")):
            return None
        if name == "model.layers.0.self_attn.q_proj":
            return pack_compressed(matrix, "float-quantized", **FP8)
        is_wide = name.endswith(("q_proj", "v_proj", "lm_head", "embed_tokens"))
        return pack_compressed(matrix, **W8A16 if is_wide else by_16 if "experts.2." in name else W4A16)

    sample = write_sample(tmp_path, pack, config, model_of("mixtral"))
    names = assert_weights_equal(NAME, sample)
    assert {"lm_head", "model.embed_tokens"} <= names == packed_in_dummy(NAME, sample)
    assert_logits_match(sample, device=device, **EAGER)


def test_a_multimodal_model_whose_lists_nest_it_differently(tmp_path):
    config = compressed_config(([r"re:model\.language_model\.layers\..*_proj"], W4A16))
    config["ignore"] = ["model.language_model.layers.0.mlp.up_proj"]

    def pack(name, matrix):
        is_chosen = is_projection(name) and not name.endswith("layers.0.mlp.up_proj")
        return pack_compressed(matrix, **W4A16) if is_chosen else None

    sample = write_sample(tmp_path, pack, config, model_of("gemma3"))
    stored, dummy = assert_weights_equal(NAME, sample), packed_in_dummy(NAME, sample)
    assert "language_model.model.layers.0.mlp.gate_proj" in stored
    assert {name.partition("layers.")[2] for name in stored} == {
        name.partition("layers.")[2] for name in dummy
    }


def test_a_folder_that_the_library_saved_with_scales_for_activations_and_the_cache(tmp_path):
    quantization, model = compressed_tensors("quantization"), one_layer()
    static = {"num_bits": 8, "strategy": "tensor", "symmetric": False}
    groups = {
        "FP8": [r"re:.*self_attn\..*_proj"],
        "W4A16": {"targets": ["re:.*down_proj"], "weights": W4A16 | ASYMMETRIC},
        "W8A8": {"targets": ["Linear"], "weights": W8A16, "input_activations": static},
    }
    config = quantization.QuantizationConfig(
        config_groups=groups, ignore=["lm_head"], kv_cache_scheme=FP8 | {"strategy": "tensor"}
    )
    quantized = copy.deepcopy(model)
    quantization.apply_quantization_config(quantized, config, show_progress=False)
    for name, parameter in quantized.named_parameters():
        if name.endswith("_scale"):
            parameter.data.fill_(2**-6)
    compressor = compressed_tensors("compressors").ModelCompressor.from_pretrained_model(quantized)
    compressor.compress_model(quantized)
    sample = Sample(tmp_path / "model", tmp_path / "reference")
    quantized.save_pretrained(sample.model)
    compressor.update_config(sample.model)
    compressor.decompress_model(quantized)
    assert not model.load_state_dict(quantized.state_dict(), strict=False).missing_keys
    model.save_pretrained(sample.reference)
    assert len(assert_weights_equal(NAME, sample)) == 7


@pytest.mark.parametrize(("scale", "zero"), [((), None), ((), (1,)), ((1,), ()), ((1, 1), (1, 1))], ids=str)
def test_a_lone_scale_or_zero_may_have_any_axes(scale, zero, tmp_path):
    def reshape(tensors):
        shapes = {"weight_scale": scale, "weight_zero_point": zero}
        return {name: t.reshape(shapes.get(name.rpartition(".")[2], t.shape)) for name, t in tensors.items()}

    weights = {"strategy": "tensor", "symmetric": zero is None}
    sample = compressed_sample(tmp_path, one_layer(), storage="int-quantized", weights=weights)
    change_tensors(sample.model, reshape)
    assert len(assert_weights_equal(NAME, sample)) == 7


def test_bytes_without_a_config_are_told_to_get_one(tmp_path):
    sample = compressed_sample(tmp_path, one_layer(), storage="float-quantized", weights=FP8)
    rewrite_config(sample.model, lambda config: config.pop("quantization_config"))
    with pytest.raises(CheckpointError, match=r"float8_e4m3fn, but .* has a quantization_config"):
        plan_of(sample.model)


def test_bytes_without_their_scale_are_told_to_get_that(tmp_path):
    sample = compressed_sample(tmp_path, one_layer(), storage="float-quantized", weights=FP8)
    change_tensors(
        sample.model, lambda kept: {n: t for n, t in kept.items() if "q_proj.weight_scale" not in n}
    )
    with pytest.raises(CheckpointError, match=r"q_proj\.weight .* Check that its scales are there"):
        plan_of(sample.model)


def test_an_old_file_has_another_name_for_its_config_and_zeros_that_are_not_packed(tmp_path):
    def pack(name, matrix):
        if not is_projection(name):
            return None
        packed = pack_compressed(matrix, **W4A16 | ASYMMETRIC)
        unpack = compressed_tensors("compressors.pack_quantized.helpers").unpack_from_int32
        tensors = packed.tensors
        tensors["weight_zero_point"] = unpack(
            tensors["weight_zero_point"], 4, tensors["weight_scale"].shape, 0
        )
        return packed

    sample = write_sample(tmp_path, pack, model=one_layer())
    entries = compressed_config((["Linear"], W4A16 | ASYMMETRIC)) | {"sparsity_config": {"format": "dense"}}
    rewrite_config(sample.model, lambda config: config.update(compression_config=entries))
    assert len(assert_weights_equal(NAME, sample)) == 7
    rewrite_config(sample.reference, lambda config: config.update(compression_config={"of": "another tool"}))
    assert set(plan_of(sample.reference).formats) == {"dense"}


def test_transforms_that_are_part_of_the_weights_change_nothing(sample):
    fused = {"config_groups": {"R1": {"type": "hadamard", "apply": [{"location": "weight_input"}]}}}
    assert len(assert_weights_equal(NAME, replace(sample, options=amend(transform_config=fused)))) == 7


@pytest.mark.parametrize(
    "preset", ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK"]
)
def test_presets_are_the_librarys(preset):
    scheme = compressed_tensors("quantization").preset_name_to_scheme(preset, ["Linear"])
    configs = (
        CompressedTensorsConfig(config_groups={preset: each}) for each in (["Linear"], scheme.model_dump())
    )
    named, spelled = (config.config_groups[preset].weights for config in configs)
    assert all(
        getattr(named, entry) == getattr(spelled, entry)
        for entry in ("type", "num_bits", "symmetric", "block")
    )


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (W4A16 | ASYMMETRIC, r"no tensor .*q_proj\.weight_zero_point"),
        (W4A16 | {"actorder": True}, r"no tensor .*q_proj\.weight_g_idx"),
        (W4A16 | {"num_bits": 8}, r"q_proj\.weight_packed .* calls for \[96, 24\]"),
        (W4A16 | {"group_size": 16}, r"q_proj\.weight_scale .* calls for \[96, 6\]"),
    ],
)
def test_tensors_that_fit_no_group_are_named(weights, message, sample):
    with pytest.raises(CheckpointError, match=message):
        plan_of(sample.model, **amend(**compressed_config((["Linear"], weights))))


def one_group(weights=W4A16, targets=("Linear",), **entries):
    return {"config_groups": {"g": {"targets": targets, "weights": weights, **entries}}}


@pytest.mark.parametrize(
    ("entries", "reason"),
    [
        ({"format": "nvfp4-pack-quantized"}, "format: .*'nvfp4-pack-quantized'"),
        ({"format": "marlin-24"}, "format: .*'marlin-24'"),
        ({"format": "dense"}, "format: .*'dense'"),
        (one_group(format="mxfp8-quantized"), "g.format: .*'mxfp8-quantized'"),
        (one_group(W4A16 | {"num_bits": 5}), "g.weights.num_bits: "),
        (one_group(W4A16 | {"type": "float"}), "g.weights: floats should have 8 bits"),
        (one_group(FP8 | {"strategy": "tensor_group"}), "g.weights.strategy: "),
        (
            one_group({"strategy": "block", "block_structure": [8, 8]}),
            "g.weights: blocks should be of floats",
        ),
        (one_group({"strategy": "group"}), "g.weights: groups should have a group_size"),
        (one_group(None), "config_groups: should have a group that quantizes weights"),
        (one_group(targets=["re:("]), "should be a regular expression"),
        ({"config_groups": {"NVFP4": ["Linear"]}}, "config_groups: NVFP4 should be spelled out"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config.format: "),
        ({"transform_config": {"config_groups": {"u": {"apply": [{"location": "input"}]}}}}, "location: "),
    ],
    ids=str,
)
def test_other_variants_are_refused_by_name(entries, reason, sample, no_weights_read):
    with pytest.raises(UnsupportedError, match=f"variant of {NAME} .*{reason}.* Use an export in"):
        plan_of(sample.model, **amend(**entries))


def test_experts_that_were_packed_merged(tmp_path):
    merged = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}

    def merge(tensors):
        kept = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
        layers = {name.partition(".experts.")[0] for name in tensors.keys() - kept.keys()}
        for layer, whole, part in itertools.product(layers, merged, ("packed", "scale")):
            names = (
                [f"{layer}.experts.{e}.{each}.weight_{part}" for each in merged[whole]] for e in range(5)
            )
            experts = [torch.cat([tensors[name] for name in own]) for own in names]
            kept[f"{layer}.experts.{whole}_{part}"] = torch.stack(experts)
        return kept

    sample = compressed_sample(tmp_path, model_of("gemma4"), lambda name: ".experts." in name)
    change_tensors(sample.model, merge)
    assert NAME in assert_logits_match(sample, **EAGER).formats
