"""Adapters in each form that PEFT saves, against peft's own logits."""

import codecs
import copy
import re

import pytest
import torch
from transformers import AutoModelForCausalLM

from engine import RequestError
from engine.testing.adapters import read_adapter
from tests.lora.helpers import (
    ATTENTION,
    CONFIG,
    EVERYTHING,
    PROJECTIONS,
    Tuned,
    adapt_each_expert,
    assert_mixed_batch_matches,
    edit_config,
    edit_tensors,
    open_with_lora,
    save_as_bin,
    tuned,
)
from tests.support.families import FAMILIES, tiny_family

ENDS = ["embed_tokens", "lm_head"]
VARIANTS = {
    "all-linear": {},
    "one part of each fused site": {"target_modules": ["k_proj", "up_proj"]},
    "one layer": {"target_modules": PROJECTIONS, "layers_to_transform": [1]},
    "a regular expression": {"target_modules": r".*\.0\.self_attn\.[qv]_proj"},
    "rank 1": {"r": 1, "lora_alpha": 1},
    "the highest rank": {"r": 40, "lora_alpha": 32},
    "rsLoRA": {"use_rslora": True, "lora_alpha": 3},
    "patterns": {
        "use_rslora": True,
        "lora_alpha": 2,
        "rank_pattern": {
            "1.self_attn.q_proj": 17,
            "q_proj": 2,
            "^model.layers.0.mlp.up_proj": 9,
            "^v_proj": 3,
        },
        "alpha_pattern": {r"0\..*_proj": 3, "(k|down)_proj": 4, "proj": 99},
    },
    "lora_bias": {"lora_bias": True, "target_modules": [*PROJECTIONS, "lm_head"]},
    "embedding and head": {"target_modules": ENDS},
    "with their base layers": {"target_modules": EVERYTHING, "save_embedding_layers": True},
    "DoRA": {"use_dora": True, "target_modules": EVERYTHING},
    "VeLoRA": {"velora_config": {"num_groups": 4}},
    "a classifier that the model lacks": {"modules_to_save": ["classifier", "score"]},
    "a saved head": {"modules_to_save": ["lm_head"]},
    "a saved embedding": {"modules_to_save": ["embed_tokens"], "target_modules": ["v_proj"]},
    "both saved": {"modules_to_save": ENDS, "save_embedding_layers": True},
}
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
EXPERT_VARIANTS = {
    "both parameters": {"target_modules": ATTENTION, "target_parameters": EXPERTS},
    "gate and up alone": {"target_modules": [], "target_parameters": EXPERTS[:1]},
    "down alone": {"target_modules": [], "target_parameters": EXPERTS[1:]},
    "the router": {"target_modules": [], "target_parameters": ["mlp.gate.weight"]},
    "patterns": {
        "target_modules": [],
        "target_parameters": [*EXPERTS, "mlp.gate.weight"],
        "rank_pattern": {"experts.gate_up_proj": 7, "gate.weight": 2},
        "alpha_pattern": {"0.mlp.experts.down_proj": 11, "gate.weight": 3},
    },
}


@pytest.fixture(scope="module")
def llm(tiny, device):
    with open_with_lora(tiny.path, device=device, max_lora_rank=40) as engine:
        yield engine


@pytest.fixture(scope="module", params=["mixtral", "qwen3_moe"])
def moe(request, tmp_path_factory, device):
    model = tiny_family(tmp_path_factory.mktemp(request.param), request.param)
    with open_with_lora(model.path, device=device) as engine:
        yield engine, model.model


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant(name, llm, tiny, tmp_path):
    adapter, other = tuned(tmp_path / "a", tiny.model, **VARIANTS[name]), tuned(tmp_path / "b", tiny.model, 1)
    assert_mixed_batch_matches(llm, tiny.model, adapter, other)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family(family, tmp_path, device):
    model = tiny_family(tmp_path / "base", family)
    # peft cannot adapt the o_proj of Gemma 4's vision tower.
    text = {"exclude_modules": ".*vision_tower.*"}
    adapters = [
        tuned(tmp_path / "all", model.model),
        tuned(tmp_path / "ends", model.model, target_modules=ENDS, save_embedding_layers=True),
        tuned(tmp_path / "dora", model.model, target_modules=["o_proj", *ENDS], use_dora=True, **text),
        tuned(tmp_path / "head", model.model, target_modules=["o_proj"], modules_to_save=["lm_head"], **text),
        tuned(tmp_path / "both", model.model, target_modules=["o_proj"], modules_to_save=ENDS, **text),
    ]
    with open_with_lora(model.path, device=device, max_loras=5) as engine:
        assert_mixed_batch_matches(engine, model.model, *adapters)


@pytest.mark.parametrize("config", [{"target_modules": ENDS[:1]}, {"modules_to_save": ENDS[:1]}])
def test_ensure_weight_tying(config, tmp_path):
    model = tiny_family(tmp_path / "base", "qwen3")
    with open_with_lora(model.path) as engine:
        adapter = tuned(tmp_path / "tied", model.model, ensure_weight_tying=True, **config)
        assert_mixed_batch_matches(engine, model.model, adapter)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_base_layers_that_differ_from_the_models(family, tmp_path):
    """As after tokens were added within a padded vocabulary. Qwen3's head is tied."""
    model = tiny_family(tmp_path / "base", family)
    changed = copy.deepcopy(model.model)
    changed.get_input_embeddings().weight.data[::2] *= -1
    config = {"target_modules": ENDS[:1], "use_dora": True, "save_embedding_layers": True}
    request = tuned(tmp_path / "adapter", changed, **config).request
    with open_with_lora(model.path) as engine:
        assert_mixed_batch_matches(
            engine, model.model, Tuned(request, read_adapter(request.lora_path, model.model))
        )


@pytest.mark.parametrize("name", EXPERT_VARIANTS)
def test_experts_as_parameters(name, moe, tmp_path):
    engine, model = moe
    adapter, other = tuned(tmp_path / "a", model, **EXPERT_VARIANTS[name]), tuned(tmp_path / "b", model, 1)
    assert_mixed_batch_matches(engine, model, adapter, other)


def test_experts_as_modules(moe, tmp_path):
    engine, model = moe
    assert_mixed_batch_matches(engine, model, adapt_each_expert(tmp_path, model))


def layouts(**by_parameter):
    parameters = {name: {"lora_B_layout": layout} for name, layout in by_parameter.items()}
    return {"unsloth_fused_expert_lora": {"parameters": parameters}}


@pytest.mark.parametrize(
    ("entries", "regrouped", "has_axis"),
    [
        ({"auto_mapping": {"unsloth_fixed": True}}, "experts", False),
        ({"auto_mapping": {"unsloth_fixed": True}, "lora_B_layout": "rank_major"}, "nothing", False),
        ({"auto_mapping": {"unsloth_fixed": True, "lora_B_layout": "rank_major"}}, "nothing", False),
        ({"lora_B_layout": "grouped_by_expert"}, "experts", True),
        (layouts(gate_up_proj="grouped_by_expert", down_proj="rank_major"), "experts.base_layer", False),
    ],
)
def test_experts_as_unsloth_orders_them(entries, regrouped, has_axis, moe, tmp_path):
    def regroup(tensors):
        for name in [name for name in tensors if regrouped in name and "lora_B" in name]:
            by_expert = tensors[name].unflatten(1, (5, -1)).mT.contiguous()
            tensors[name] = by_expert if has_axis else by_expert.flatten(1)
        return tensors

    engine, model = moe
    adapter = tuned(tmp_path / "a", model, target_modules=[], target_parameters=EXPERTS)
    edit_tensors(adapter.folder, regroup)
    edit_config(adapter.folder, **entries)
    assert_mixed_batch_matches(engine, model, adapter)


def test_experts_in_an_order_that_differs_by_layer(moe, tmp_path):
    engine, model = moe
    adapter = tuned(tmp_path / "a", model, target_modules=[], target_parameters=EXPERTS)
    edit_config(adapter.folder, **layouts(down_proj="mixed"))
    with pytest.raises(RequestError, match="lora_B_layout is 'mixed'"):
        assert_mixed_batch_matches(engine, model, adapter)


@pytest.mark.parametrize("version", ["0.19.0", None])
def test_experts_from_before_peft_turned_them_upright(version, tmp_path):
    """Its A went with the outputs and its B with the inputs. Only the version tells so of a square matrix."""

    def exchange(tensors):
        for name in [name for name in tensors if "experts" in name and "lora_A" in name]:
            down, up = tensors[name], tensors[other := name.replace("lora_A", "lora_B")]
            tensors[name] = up.unflatten(1, (5, -1)).permute(2, 1, 0).flatten(0, 1)
            tensors[other] = down.unflatten(0, (-1, 5)).permute(2, 1, 0).flatten(1)
        return tensors

    model = tiny_family(tmp_path / "base", "mixtral", intermediate_size=48)
    adapter = tuned(tmp_path / "old", model.model, target_modules=[], target_parameters=EXPERTS)
    edit_tensors(adapter.folder, exchange)
    edit_config(adapter.folder, peft_version=version)
    with open_with_lora(model.path) as engine:
        assert_mixed_batch_matches(engine, model.model, adapter)


def _edit_in_the_adapters_name(folder):
    named = re.compile(r"(lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector)")
    edit_tensors(folder, lambda tensors: {named.sub(r"\1.default", k): v for k, v in tensors.items()})


def _edit_on_windows(folder):
    (folder / CONFIG).write_bytes(codecs.BOM_UTF8 + (folder / CONFIG).read_bytes().replace(b"\n", b"\r\n"))


def _edit_to_an_early_config(folder):
    entries = '"r": 5, "lora_alpha": 7, "use_dora": true, "enable_lora": null, "merge_weights": true'
    (folder / CONFIG).write_text(f'{{"peft_type": "lora", "bias": "none", {entries}}}')


def _edit_in_unsloth(folder):
    edit_config(folder, unsloth_training_method="qlora", unsloth_load_in_4bit=True)


@pytest.mark.parametrize(
    "edit",
    [save_as_bin, _edit_in_the_adapters_name, _edit_on_windows, _edit_to_an_early_config, _edit_in_unsloth],
)
def test_other_ways_to_save_it(edit, llm, tiny, tmp_path):
    adapter = tuned(tmp_path, tiny.model, **VARIANTS["DoRA"])
    edit(tmp_path)
    assert_mixed_batch_matches(llm, tiny.model, adapter)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_tensors_of_16_bits(dtype, llm, tiny, tmp_path):
    request = tuned(tmp_path, tiny.model).request
    edit_tensors(tmp_path, lambda tensors: {name: tensor.to(dtype) for name, tensor in tensors.items()})
    assert_mixed_batch_matches(llm, tiny.model, Tuned(request, read_adapter(tmp_path, tiny.model)))


def test_entries_of_a_later_peft_that_are_switched_off(llm, tiny, tmp_path):
    adapter = tuned(tmp_path, tiny.model)
    edit_config(tmp_path, use_novelty=False, novelty_config=None, novelty_pattern={})
    assert_mixed_batch_matches(llm, tiny.model, adapter)


@pytest.mark.parametrize("is_text_only", [False, True])
def test_experts_beside_a_shared_one(is_text_only, tmp_path, device):
    """Trainers load Qwen3.5 with its tower or without, which changes every name."""
    model = tiny_family(tmp_path / "base", "qwen3_5_moe")
    trained = AutoModelForCausalLM.from_pretrained(model.path) if is_text_only else model.model
    adapter = tuned(tmp_path / "adapter", trained, target_parameters=[*EXPERTS, "mlp.gate.weight"])
    with open_with_lora(model.path, device=device) as engine:
        assert_mixed_batch_matches(engine, model.model, adapter)
