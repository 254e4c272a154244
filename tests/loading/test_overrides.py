"""An override, in either spelling and on a file in either, gives the model that has that setting."""

import copy

import pytest

from engine import CheckpointError
from tests.support.configs import as_transformers_4, rewrite_config
from tests.support.families import tiny_family
from tests.support.reference import assert_matches
from tests.support.tiny import generate, open_engine, random_prompts, scored

PROMPTS = random_prompts(5, 90)
FULL, SLIDING = "full_attention", "sliding_attention"
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 128}


def rope(**parameters):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0, **parameters}}


def gemma_rope(theta=500.0, factor=8.0, local_theta=60.0):
    full = {"rope_type": "linear", "rope_theta": theta, "factor": factor}
    return {"rope_parameters": {FULL: full, SLIDING: {"rope_type": "default", "rope_theta": local_theta}}}


CASES = [
    ("gemma3", {"rope_theta": 9000.0}, gemma_rope(theta=9000.0)),
    ("gemma3", {"text_config": {"rope_scaling": {"type": "linear", "factor": 2.0}}}, gemma_rope(factor=2.0)),
    ("gemma3_text", {"rope_parameters": {"rope_theta": 5.0}}, gemma_rope(theta=5.0)),
    ("gemma3_text", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, gemma_rope(factor=2.0)),
    ("gemma3_text", {"rope_parameters": {SLIDING: {"rope_theta": 7.0}}}, gemma_rope(local_theta=7.0)),
    ("gemma3_text", {"rope_local_base_freq": 7.0}, gemma_rope(local_theta=7.0)),
    ("gemma3_text", {"sliding_window_pattern": 2}, {"layer_types": [SLIDING, FULL] * 2}),
    ("qwen2", {"max_window_layers": 2}, {"max_window_layers": 2}),
    ("qwen2", {"rope_scaling": YARN}, rope(**YARN)),
    ("qwen2", {"rope_parameters": None, "rope_theta": 70.0}, rope(rope_theta=70.0)),
    ("phi3", {"rope_scaling": None}, rope(partial_rotary_factor=0.75)),
    ("phi3", {"rope_scaling": None, "partial_rotary_factor": 0.5}, rope(partial_rotary_factor=0.5)),
    (
        "phi3",
        {"rope_scaling": {"original_max_position_embeddings": 8}},
        {"original_max_position_embeddings": 8},
    ),
]


@pytest.mark.parametrize("spelling", [lambda config: None, as_transformers_4], ids=["new", "old"])
@pytest.mark.parametrize(("family", "overrides", "settings"), CASES)
def test_an_override_takes_effect(family, overrides, settings, spelling, tmp_path):
    expected, given = tiny_family(tmp_path / "expected", family, **settings), copy.deepcopy(overrides)
    tiny_family(tmp_path / "stored", family)
    rewrite_config(tmp_path / "stored", spelling)
    with open_engine(tmp_path / "stored", hf_overrides=given) as llm:
        assert llm.plan.model_max_len == 256
        assert_matches(expected.model, generate(llm, PROMPTS, scored()))
    assert given == overrides


def test_scaling_added_to_a_file_in_the_other_spelling_keeps_its_theta(tmp_path):
    expected = tiny_family(tmp_path, "qwen3", **rope(**YARN))
    rewrite_config(tmp_path, lambda config: config.update(rope(), rope_scaling=YARN))
    with open_engine(tmp_path) as llm:
        assert_matches(expected.model, generate(llm, PROMPTS, scored()))

    rewrite_config(tmp_path, lambda config: config.update(rope_theta=10000.0))
    with pytest.raises(CheckpointError, match=r"rope_theta=10000\.0, but 500\.0"):
        open_engine(tmp_path)
    with open_engine(tmp_path, hf_overrides={"rope_theta": 500.0}) as llm:
        assert_matches(expected.model, generate(llm, PROMPTS, scored()))
