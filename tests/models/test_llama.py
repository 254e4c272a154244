import json

import pytest
import torch

from tests.support.reference import assert_matches, largest_error, reference_logits
from tests.support.tiny import GRAPHS, TinyModel, generate, open_engine, random_prompts, scored


def rope(**parameters):
    return {"rope_parameters": {"rope_theta": 500.0, **parameters}}


SCALED = {
    "linear": rope(rope_type="linear", factor=4.0),
    "llama3": rope(
        rope_type="llama3",
        factor=8.0,
        low_freq_factor=1.0,
        high_freq_factor=4.0,
        original_max_position_embeddings=32,
    ),
    "yarn": rope(rope_type="yarn", factor=8.0, original_max_position_embeddings=32),
}
VARIANTS = {
    "grouped": {},
    "tied": {"tie_word_embeddings": True},
    "ungrouped, with biases": {"num_key_value_heads": 6, "attention_bias": True, "mlp_bias": True},
    "one kv head of its own size": {
        "num_key_value_heads": 1,
        "head_dim": 40,
        "hidden_act": "gelu_pytorch_tanh",
    },
    "stored in bfloat16 shards": {"stored_dtype": torch.bfloat16, "max_shard_size": "60KB"},
    "stored in float16": {"stored_dtype": torch.float16},
    **SCALED,
}
PROMPTS = random_prompts(1, 7, 33, 190)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logprobs_match_transformers(variant, device, tmp_path):
    tiny = TinyModel(tmp_path, **VARIANTS[variant])
    with open_engine(tmp_path, device=device) as llm:
        assert_matches(tiny.model, generate(llm, PROMPTS, scored(prompt_logprobs=3)), with_prompts=True)


@pytest.mark.parametrize("kind", SCALED)
def test_older_config_spellings_and_overrides_of_the_scaling(kind, tmp_path):
    tiny = TinyModel(tmp_path, **SCALED[kind])
    with open_engine(tmp_path, hf_overrides={"rope_scaling": None}) as llm:
        assert largest_error(tiny.model, generate(llm, PROMPTS[-1], scored())[0]) > 0.1

    config = json.loads((tmp_path / "config.json").read_text())
    scaling = config.pop("rope_parameters")
    config |= {"rope_theta": scaling.pop("rope_theta"), "torch_dtype": config.pop("dtype")}
    scaling["type"] = scaling.pop("rope_type")
    (tmp_path / "config.json").write_text(json.dumps(config | {"rope_scaling": scaling}))
    with open_engine(tmp_path) as llm:
        assert_matches(tiny.model, generate(llm, PROMPTS[-1], scored()))

    unscaled = {"rope_parameters": {"rope_type": "default", "rope_theta": config.pop("rope_theta")}}
    (tmp_path / "config.json").write_text(json.dumps(config | unscaled))
    with open_engine(tmp_path, hf_overrides={"rope_scaling": scaling}) as llm:
        assert_matches(tiny.model, generate(llm, PROMPTS[-1], scored()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sixteen_bits_stay_as_near_to_float32_as_transformers_does(dtype, device, tmp_path):
    tiny = TinyModel(tmp_path, stored_dtype=dtype, head_dim=64)
    with open_engine(tmp_path, device=device, dtype="auto") as llm:
        assert llm.plan.dtype == str(dtype).removeprefix("torch.")
        outputs = generate(llm, PROMPTS, scored(prompt_logprobs=-1))
    narrow = tiny.rounded_to(dtype)
    tokens = PROMPTS[-1] + outputs[-1].outputs[0].token_ids
    exact, rounded = (reference_logits(model, tokens).log_softmax(1) for model in (tiny.model, narrow))
    assert_matches(tiny.model, outputs, tolerance=1.5 * (exact - rounded).abs().max())


@pytest.mark.parametrize("block_size", [1, 5, 64])
def test_any_block_size(block_size, tiny, device):
    options = {"block_size": block_size, "num_gpu_blocks_override": 400 // block_size}
    with open_engine(tiny.path, device=device, **options) as llm:
        assert_matches(tiny.model, generate(llm, PROMPTS, scored()))


def test_the_reference_kernels(tiny, device):
    with open_engine(tiny.path, device=device, kernels="torch") as llm:
        assert list(llm.plan.fallbacks) == [GRAPHS[device]]
        assert_matches(tiny.model, generate(llm, PROMPTS, scored()))
