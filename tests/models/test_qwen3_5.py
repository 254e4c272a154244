"""What a state for each sequence adds: snapshots, preemption, memory, and its split over ranks."""

import json
import logging
import shutil

import pytest
import torch

from engine import EngineError
from engine.bench.shapes import SHAPES
from engine.loading.core_plugin import create_host
from engine.loading.planner import draw_up
from engine.scheduling.states import StateKeeper
from tests.support.families import tiny_family
from tests.support.processes import layout
from tests.support.reference import assert_idle, assert_matches, poison_pool, scheduler_of
from tests.support.tensors import change_tensors
from tests.support.tiny import GRAPHS, generate, open_engine, random_prompts, scored
from tests.support.tokenizers import END_OF_TURN

SYSTEM, QUESTION, REPLY, FOLLOW_UP = ([*each, END_OF_TURN] for each in random_prompts(21, 30, 9, 24))
(CUE,) = random_prompts(7, seed=1)
SMALL_BLOCKS = {"block_size": 4, "max_num_batched_tokens": 40}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Its memories last, so that a state from the wrong place or time shows."""
    tiny = tiny_family(tmp_path_factory.mktemp("qwen3_5"), "qwen3_5_moe")
    for name, parameter in tiny.model.named_parameters():
        if name.endswith("A_log"):
            parameter.data.copy_(torch.linspace(-5, 0, len(parameter)))
    tiny.model.generation_config.eos_token_id = END_OF_TURN
    tiny.model.save_pretrained(tiny.path)
    return tiny


def converse(llm):
    """Two turns of one conversation, the second one twice at once, and then another conversation."""
    second_turn = SYSTEM + QUESTION + REPLY + FOLLOW_UP + CUE
    turns = [[SYSTEM + QUESTION + CUE], [second_turn, second_turn], [SYSTEM + FOLLOW_UP + CUE]]
    outputs = [output for prompts in turns for output in generate(llm, prompts, scored())]
    assert [output.num_cached_tokens for output in outputs] == [0, 52, 88, 20]
    assert_idle(llm)
    return outputs


def test_turns_resume_from_snapshots_at_the_ends_of_messages(tiny, device):
    with open_engine(tiny.path, device=device, async_scheduling=True, **SMALL_BLOCKS) as llm:
        assert GRAPHS[device] in llm.plan.features
        poison_pool(llm)
        assert_matches(tiny.model, converse(llm))

        with torch.inference_mode():
            for _, memories in llm._front.loop.replicas[0].worker.runner.pool.states.values():
                memories.zero_()
        forgetful = generate(llm, [SYSTEM + QUESTION + CUE], scored())
        with pytest.raises(AssertionError):
            assert_matches(tiny.model, forgetful)

        llm.reset_prefix_cache()
        (cold,) = generate(llm, [SYSTEM + QUESTION + CUE], scored())
        assert cold.num_cached_tokens == 0


@pytest.mark.parametrize(("num_state_slots", "caches"), [(3, True), (12, True), (12, False)])
def test_preempted_sequences_resume_or_start_again(tiny, num_state_slots, caches, device, monkeypatch):
    admit, restarts = StateKeeper.admit, []

    def watch(keeper, sequence, start, fork):
        if sequence.num_cached_tokens is not None:
            restarts.append(start)
        admit(keeper, sequence, start, fork)

    monkeypatch.setattr(StateKeeper, "admit", watch)
    prompts = [SYSTEM + each for each in random_prompts(1, 6, 19, 2, 11)]
    options = SMALL_BLOCKS | {"num_gpu_blocks_override": 28, "num_state_slots": num_state_slots}
    options |= {"enable_prefix_caching": caches}
    with open_engine(tiny.path, device=device, async_scheduling=True, **options) as llm:
        poison_pool(llm)
        assert_matches(tiny.model, generate(llm, prompts, scored(40)))
        assert scheduler_of(llm).num_preemptions == len(restarts) > 0
        assert_idle(llm)
    assert any(restarts) == caches


@pytest.mark.usefixtures("quick_workers")
@pytest.mark.parametrize(("tp", "pp"), [(3, 1), (1, 3)])
def test_ranks_keep_their_own_parts_of_a_state(tiny, tp, pp, device):
    """Three ranks share two key heads. Of three stages, one has no states, and two have no keys."""
    with open_engine(tiny.path, **layout(device, tp, pp), **SMALL_BLOCKS) as llm:
        assert [rank.state_bytes > 0 for rank in llm.plan.ranks] == [True, pp == 1, True]
        assert_matches(tiny.model, converse(llm))


def test_a_text_only_config_with_a_multimodal_model_s_tensors(tiny, tmp_path, caplog):
    config = json.loads((tiny.path / "config.json").read_text())["text_config"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").symlink_to(tiny.path / "model.safetensors")
    with caplog.at_level(logging.WARNING), open_engine(tmp_path, skip_tokenizer_init=True) as llm:
        assert_matches(tiny.model, generate(llm, [SYSTEM], scored()))
    assert caplog.text.count("Skipping model.visual: only the text model runs.") == 1


@pytest.mark.parametrize("depth", [1, 3])
def test_the_names_that_transformers_5_5_saved(depth, tiny, tmp_path, caplog):
    def renamed(name):
        name = name.replace("language_model.", "language_model." * depth)
        return name.replace("model.visual", "model.language_model.visual")

    folder = shutil.copytree(tiny.path, tmp_path / "model")
    change_tensors(folder, lambda tensors: {renamed(name): each for name, each in tensors.items()})
    with open_engine(folder, num_state_slots=2) as llm:
        assert_matches(tiny.model, generate(llm, [SYSTEM], scored()))
    assert "Skipping model.language_model.visual:" in caplog.text
    assert "With num_state_slots=2, a conversation's turns compute it again" in caplog.text


@pytest.fixture
def plan_27b(tmp_path):
    """In 4 bits."""
    packed = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["qwen3.5-27b"] | {"quantization_config": packed}))
    card = {"model": tmp_path, "load_format": "dummy", "gpu_memory": "24GiB"}
    return lambda **options: draw_up(create_host(), card | options, may_imagine=True).plan


def test_states_share_the_cache_s_memory(plan_27b):
    plan = plan_27b()
    assert plan.state_bytes == 48 * (48 * 128 * 128 + 3 * 10240) * 4
    assert plan.block_bytes == 16 * 16 * 2 * 4 * 256 * 2
    assert 4 <= plan.max_num_seqs == plan.num_states
    assert plan.all_state_bytes < plan.kv_bytes
    assert f"{plan.num_states} of 149.62 MiB, for sequences and snapshots" in str(plan)

    short = plan_27b(max_model_len=4096)
    assert 0 <= short.kv_bytes - short.all_state_bytes < 2 * plan.state_bytes
    assert plan_27b(num_state_slots=1).max_model_len > plan.max_model_len
    assert 0 <= 2**30 - plan_27b(kv_cache_memory_bytes="1GiB").cache_bytes < plan.block_bytes


def test_no_memory_goes_to_sequences_that_have_no_state(plan_27b):
    usual = plan_27b()
    assert plan_27b(max_model_len=usual.max_model_len).max_num_seqs == usual.max_num_seqs
    assert plan_27b(num_state_slots=20).max_num_seqs == 20
    assert plan_27b(gpu_memory="21.2GiB").num_states


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_state_slots": 500}, "GiB for states, .* To run, .*lower num_state_slots"),
        ({"hf_overrides": {"linear_num_key_heads": 0}}, "linear_num_key_heads=0. It should be"),
        ({"kv_cache_memory_bytes": "100MiB"}, "beside 149.62 MiB of states"),
        ({"hf_overrides": {"linear_num_key_heads": 5}}, "cannot share its 5 key heads"),
        ({"hf_overrides": {"layer_types": ["linear_attention"] * 64}}, "No layer .* has a KV cache"),
        ({"hf_overrides": {"layer_types": ["sliding_attention"] * 64}}, "has 'sliding_attention'"),
        ({"hf_overrides": {"hidden_act": "gelu_new"}}, "only silu"),
    ],
)
def test_refusals(plan_27b, options, message):
    with pytest.raises(EngineError, match=message):
        plan_27b(**options)
