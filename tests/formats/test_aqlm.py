import pytest

from engine import UnsupportedError
from engine.testing import random_model
from tests.formats.helpers import assert_logits_match, subject_of
from tests.formats.samples import aqlm_sample, model_of
from tests.support.configs import plan_of, rewrite_config
from tests.support.tensors import read_tensors

EAGER = {"enforce_eager": True, "max_num_seqs": 2, "max_num_batched_tokens": 32}


@pytest.mark.parametrize(
    "scheme", [(1, 16, 8), (2, 8, 8), (1, 16, 16), (1, 8, 8), (8, 8, 32), (1, 15, 8), (4, 6, 8)], ids=str
)
def test_schemes(scheme, device, tmp_path):
    sample = aqlm_sample(tmp_path, random_model(num_hidden_layers=1), *scheme)
    assert (read_tensors(sample.model)["model.layers.0.mlp.up_proj.codes"] < 0).any()
    assert_logits_match(sample, device=device, **EAGER)


def test_each_expert_has_its_own_large_codebooks(device, tmp_path):
    model = model_of("mixtral", num_hidden_layers=1, num_local_experts=3)
    assert_logits_match(aqlm_sample(tmp_path, model, 1, 16), device=device, **EAGER)


def test_a_packed_embedding_that_is_also_the_head(tmp_path):
    sample = aqlm_sample(tmp_path, random_model(tie_word_embeddings=True), is_chosen=lambda name: True)
    assert_logits_match(sample)


def test_a_listed_bias_leaves_its_module_packed(tmp_path):
    listed = ["lm_head.weight", "model.layers.0.self_attn.q_proj.bias", "model.layers.1.mlp.up_proj.weight"]
    sample = aqlm_sample(
        tmp_path,
        model_of("qwen2"),
        is_chosen=lambda name: name.endswith("_proj") and f"{name}.weight" not in listed,
        linear_weights_not_to_quantize=listed,
    )
    subject = subject_of("aqlm", sample)
    dummy = subject.plan(load_format="dummy").skeleton.specs
    assert {module for module, spec in dummy.items() if spec.format.name == "aqlm"} == set(subject.specs)


@pytest.mark.parametrize("family", ["llama", "mistral", "mixtral"])
def test_the_model_types_from_before_transformers_knew_the_format(family, tmp_path):
    def make_old(config):
        scheme = config.pop("quantization_config")
        del scheme["quant_method"]
        (class_name,) = config["architectures"]
        config["auto_map"] = {"AutoConfig": f"configuration_{family}_aqlm.Config"}
        config |= {"model_type": f"{family}_aqlm", "architectures": [f"{class_name}_AQLM"], "aqlm": scheme}

    sample = aqlm_sample(tmp_path, model_of(family))
    rewrite_config(sample.model, make_old)
    assert assert_logits_match(sample, quantization="aqlm").architecture == family


@pytest.mark.parametrize("is_scaled", [True, False])
def test_rope_is_what_the_config_says(is_scaled, tmp_path):
    model = model_of("llama") if is_scaled else model_of("llama", rope_parameters={"rope_theta": 500.0})
    assert_logits_match(aqlm_sample(tmp_path, model))


@pytest.mark.parametrize("entries", [{"out_group_size": 2}, {"nbits_per_codebook": 20}, {"in_group_size": 6}])
def test_other_variants_are_refused_by_name(entries, tmp_path, no_weights_read):
    sample = aqlm_sample(tmp_path)
    with pytest.raises(UnsupportedError, match=f"variant of aqlm .* {next(iter(entries))}: "):
        plan_of(sample.model, hf_overrides={"quantization_config": entries})
