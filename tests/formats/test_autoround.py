import json
from dataclasses import replace

import pytest
import torch

from engine import CheckpointError, UnsupportedError
from engine.testing import Packed, random_model, write_sample
from tests.formats.helpers import (
    EAGER,
    amend,
    assert_logits_match,
    assert_weights_equal,
    one_layer,
    packed_in_dummy,
)
from tests.formats.makers import pack_auto_round
from tests.formats.samples import autoround_config, autoround_sample, is_projection, model_of
from tests.support.configs import plan_of, rewrite_config


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return autoround_sample(tmp_path_factory.mktemp("autoround"), one_layer())


@pytest.mark.parametrize(
    ("packing", "bits", "group_size", "sym"),
    [
        ("auto_round:auto_gptq", 2, 16, False),
        ("auto_round:auto_gptq", 3, 32, True),
        ("auto_round:auto_gptq", 3, 32, False),
        ("auto_round:auto_gptq", 8, -1, True),
        ("auto_round", 2, 32, False),
        ("auto_round", 3, -1, False),
        ("auto_round", 8, 32, False),
        ("auto_round:auto_awq", 4, 32, False),
        ("auto_round:auto_awq", 4, -1, True),
    ],
)
def test_weights_equal_auto_rounds(packing, bits, group_size, sym, tmp_path):
    variant = {"packing": packing, "bits": bits, "group_size": group_size, "sym": sym}
    assert len(assert_weights_equal("autoround", autoround_sample(tmp_path, one_layer(), **variant))) == 7


def test_a_last_group_that_is_padded(tmp_path):
    """The export without a model stores whole groups."""

    def pack(name, matrix):
        if not name.endswith("down_proj"):
            return None
        padding = -matrix.shape[1] % 64
        assert padding
        packed = pack_auto_round(torch.nn.functional.pad(matrix, (0, padding)), group_size=64)
        return Packed(packed.tensors, packed.matrix[:, :-padding])

    sample = write_sample(tmp_path, pack, autoround_config(group_size=64), one_layer())
    assert len(assert_weights_equal("autoround", sample)) == 1


def test_rules_by_name_and_by_pattern_a_packed_head_and_experts(device, tmp_path):
    rules = {
        r".*\.(q|v)_proj.*": {"bits": 8},
        "model.layers.0.self_attn.q_proj": {"group_size": -1, "sym": None},
        "layers.1.self_attn.o_proj": {"bits": 16, "data_type": "float", "act_bits": 16},
        # transformers' name for them, which the files do not use.
        r".*mlp\.experts\.2\..*": {"group_size": 16, "sym": False},
        "lm_head": {"bits": 8, "group_size": 32, "act_bits": 16, "super_bits": None},
    }

    def pack(name, matrix):
        if name.endswith(("embed_tokens", ".gate", "layers.1.self_attn.o_proj")):
            return None
        if name == "model.layers.0.self_attn.q_proj":
            return pack_auto_round(matrix, group_size=-1)
        if "experts.2." in name:
            return pack_auto_round(matrix, group_size=16, sym=False)
        return pack_auto_round(matrix, bits=8 if name.endswith(("q_proj", "v_proj", "lm_head")) else 4)

    config = autoround_config() | {"extra_config": rules, "block_name_to_quantize": "model.layers"}
    sample = write_sample(tmp_path, pack, config, model_of("mixtral", vocab_size=352))
    names = assert_weights_equal("autoround", sample)
    assert "lm_head" in names and packed_in_dummy("autoround", sample) == names
    assert_logits_match(sample, device=device, **EAGER)


@pytest.mark.parametrize(
    "blocks",
    ["model.language_model.layers.1, model.visual", [["language_model.model.layers.1"]], ["model.layers.1"]],
)
def test_rules_may_nest_the_text_model_in_any_way(blocks, tmp_path):
    def pack(name, matrix):
        # Both sizes give two groups, so only the rule tells them apart.
        size = 48 if name.endswith("k_proj") else 64
        is_chosen = is_projection(name) and "layers.1." in name
        return (
            pack_auto_round(matrix, "auto_round:gptqmodel", group_size=size, sym=False) if is_chosen else None
        )

    rules = {"model.language_model.layers.1.self_attn.k_proj": {"group_size": 48}}
    config = autoround_config("auto_round:gptqmodel", group_size=64, sym=False)
    # With an index, the maker's layer runs only if it is no taller than wide.
    model = random_model(intermediate_size=96)
    sample = write_sample(
        tmp_path, pack, config | {"extra_config": rules, "block_name_to_quantize": blocks}, model
    )
    assert packed_in_dummy("autoround", sample) == assert_weights_equal("autoround", sample)


@pytest.mark.parametrize(
    ("packing", "backend"),
    [
        ("auto_round", "auto_round:exllamav2"),
        ("auto_round:auto_gptq", "auto_round:gptq:exllamav2"),
        ("auto_round:auto_awq", "auto_round:awq"),
    ],
)
def test_an_old_config_in_a_file_of_its_own(packing, backend, tmp_path):
    sample = autoround_sample(tmp_path, one_layer(), packing=packing, sym=False)
    rewrite_config(sample.model, lambda config: config.pop("quantization_config"))
    entries = {"quant_method": "intel/auto-round", "backend": backend, "group_size": 32, "sym": False}
    (sample.model / "quantization_config.json").write_text(json.dumps(entries))
    assert len(assert_weights_equal("autoround", sample)) == 7


def test_symmetric_zeros_betray_a_wrong_packing(sample):
    wrong = replace(sample, options=amend(packing_format="auto_round:gptqmodel", backend="auto"))
    with pytest.raises(CheckpointError, match=r"hf_overrides=.*'packing_format': 'auto_round:auto_gptq'"):
        assert_weights_equal("autoround", wrong)


def test_tensors_that_fit_no_rule_are_named(sample):
    with pytest.raises(CheckpointError, match=r"q_proj\.qweight .* is \[12, 96\] .* calls for \[24, 96\]"):
        plan_of(sample.model, **amend(bits=8, extra_config={"down_proj": {"bits": 2}}))


@pytest.mark.parametrize(
    ("entries", "name"),
    [
        ({"bits": 5}, "bits"),
        ({"group_size": 0}, "group_size"),
        ({"data_type": "mx_int"}, "data_type"),
        ({"data_type": "nv_fp"}, "data_type"),
        ({"act_bits": 8}, "act_bits"),
        ({"packing_format": "auto_round:llm_compressor"}, "packing_format"),
        ({"packing_format": "auto_round:auto_awq", "extra_config": {"up_proj": {"bits": 8}}}, "bits"),
        ({"rotation_config": {"block_size": 32}}, "rotation_config"),
        ({"spinquant_config": {"r4": True}}, "spinquant_config"),
        ({"extra_config": {"(": {}}}, "extra_config"),
        ({"extra_config": {"lm_head": {"bits": 6}}}, "extra_config.lm_head.bits"),
    ],
    ids=str,
)
def test_other_variants_are_refused_by_name(entries, name, sample, no_weights_read):
    with pytest.raises(UnsupportedError, match=f"variant of autoround .* {name}: .* Use an export with"):
        plan_of(sample.model, **amend(**entries))
