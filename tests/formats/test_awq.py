import json
import re

import pytest

from engine import UnsupportedError
from engine.testing import random_model
from tests.formats.helpers import assert_logits_match, assert_weights_equal, subject_of
from tests.formats.samples import awq_sample, is_projection, model_of
from tests.support.configs import plan_of, rewrite_config
from tests.support.tensors import change_tensors


@pytest.mark.parametrize(
    ("version", "group_size", "hidden", "mlp"),
    [
        ("gemm", 128, 384, 128),
        ("gemm", -1, 96, 160),
        ("gemm", 24, 96, 192),
        ("gemm", 12, 96, 192),
        ("gemv", 32, 96, 288),
        ("gemv", 64, 192, 1088),
        ("gemv", 128, 384, 1152),
    ],
)
def test_layouts_and_group_sizes(version, group_size, hidden, mlp, device, tmp_path):
    sizes = {
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "head_dim": hidden // 3,
        "num_attention_heads": 3,
    }
    model = random_model(num_hidden_layers=1, num_key_value_heads=1, **sizes)
    sample = awq_sample(tmp_path, model, group_size, version)
    assert len(assert_weights_equal("awq", sample)) == 7
    assert_logits_match(sample, device=device, enforce_eager=True, max_num_seqs=2, max_num_batched_tokens=32)


def test_the_tensors_decide_what_is_converted_and_not_the_skip_list(tmp_path):
    sample = awq_sample(
        tmp_path,
        is_chosen=lambda name: is_projection(name) and "layers.0.self_attn" not in name,
        modules_to_not_convert=["gate", "down_proj"],
    )
    assert len(assert_weights_equal("awq", sample)) == 10


def test_the_older_config_file_as_windows_saves_it(tmp_path):
    sample = awq_sample(tmp_path, model_of("mistral"), version="gemv")
    rewrite_config(sample.model, lambda config: config.pop("quantization_config"))
    entries = {
        "zero_point": True,
        "q_group_size": 32,
        "w_bit": 4,
        "version": "GEMV",
        "modules_to_not_convert": None,
    }
    (sample.model / "quant_config.json").write_text(
        json.dumps(entries, indent=1), "utf-8-sig", newline="\r\n"
    )
    assert "awq" in assert_logits_match(sample, quantization="AWQ_Marlin").formats


@pytest.mark.parametrize(
    "entries",
    [
        {"version": "gemv_fast"},
        {"version": "marlin"},
        {"zero_point": False},
        {"bits": 8},
        {"group_size": 0},
        {"rotation": "hadamard"},
        {"dynamic": {".*": {"bits": 4}}},
    ],
)
def test_other_variants_are_refused_by_name(entries, tmp_path, no_weights_read):
    sample = awq_sample(tmp_path)
    ((name, value),) = entries.items()
    with pytest.raises(UnsupportedError, match=f"variant of awq .* {name}: .*got {re.escape(repr(value))}"):
        plan_of(sample.model, hf_overrides={"quantization_config": entries})


def test_symmetric_weights_as_gptqmodel_describes_them(tmp_path):
    entries = {
        "zero_point": False,
        "sym": True,
        "format": "gemm",
        "dynamic": {"-:lm_head": {}},
        "adapter": None,
    }
    assert len(assert_weights_equal("awq", awq_sample(tmp_path, **entries))) == 14


def test_a_tied_matrix_that_is_stored_as_the_head(tmp_path):
    sample = awq_sample(tmp_path, random_model(tie_word_embeddings=True))
    weight_bytes = plan_of(sample.model).weight_bytes
    renamed = {"model.embed_tokens.weight": "lm_head.weight"}
    change_tensors(sample.model, lambda tensors: {renamed.get(name, name): t for name, t in tensors.items()})
    assert assert_logits_match(sample).weight_bytes == weight_bytes


def test_dummy_weights_follow_the_skip_list(tmp_path):
    sample = awq_sample(tmp_path, model_of("qwen3_moe"), modules_to_not_convert=["gate", "model.layers.0."])
    specs = subject_of("awq", sample).plan(load_format="dummy").skeleton.specs
    converted = {module.name for module, spec in specs.items() if spec.format.name == "awq"}
    assert converted == {
        module.name for module in specs if module.kind == "linear" and "layers.0." not in module.name
    }
    assert "model.layers.1.mlp.gate_proj" in converted
