"""Ranks in real processes, against transformers and peft. `tests/matrix` has every format and family."""

import random

import pytest
from safetensors import safe_open
from safetensors.torch import load_file

from engine import RequestOutputKind, SamplingParams
from engine.testing.logits import check_logits
from engine.testing.samples import load_reference
from tests.formats.samples import awq_sample, gptq_sample, model_of
from tests.lora.helpers import (
    EVERYTHING,
    PROJECTIONS,
    adapt_each_expert,
    assert_mixed_batch_matches,
    open_with_lora,
    tuned,
)
from tests.support.families import tiny_family
from tests.support.plugins import hampered
from tests.support.processes import layout
from tests.support.reference import assert_idle, assert_matches
from tests.support.tiny import GRAPHS, TinyModel, generate, open_engine, random_prompts, scored, tokens_of

NO_TEXT = {"skip_tokenizer_init": True}


def test_an_mlp_three_groups_wide_splits_unevenly(device, tmp_path):
    sample = awq_sample(tmp_path, model_of(intermediate_size=96, num_hidden_layers=3))
    with open_engine(sample.model, **layout(device, tp=2), **NO_TEXT) as llm:
        check_logits(llm, {None: load_reference(sample.reference)})
        first, second = llm.plan.ranks
        assert first.formats["awq"] < second.formats["awq"]
        assert GRAPHS[device] in llm.plan.features


def test_act_order_whose_every_row_shard_touches_every_group(device, tmp_path):
    sample = gptq_sample(tmp_path, model_of(intermediate_size=192), desc_act=True)
    groups = load_file(sample.model / "model.safetensors")["model.layers.0.mlp.down_proj.g_idx"]
    assert all(len(shard.unique()) == 6 for shard in groups.chunk(3))
    with open_engine(sample.model, **layout(device, tp=3), **NO_TEXT) as llm:
        check_logits(llm, {None: load_reference(sample.reference)})


@pytest.mark.parametrize("stages", [2, 3])
def test_tied_embeddings_on_both_ends_of_uneven_stages(stages, deep, device):
    with safe_open(deep.path / "model.safetensors", "pt") as stored:
        assert "lm_head.weight" not in stored.keys()  # noqa: SIM118
    with open_engine(deep.path, **layout(device, pp=stages), max_num_batched_tokens=32) as llm:
        assert len({rank.num_layers for rank in llm.plan.ranks}) > 1
        outputs = generate(llm, random_prompts(1, 5, 17, 130), scored(prompt_logprobs=-1))
        assert_matches(deep.model, outputs, with_prompts=True)
        assert_idle(llm)


def test_every_kind_of_adapter_is_split_to_match(device, tmp_path):
    """Three ranks share two KV heads, and the model has biases of its own."""
    model = TinyModel(tmp_path / "model", attention_bias=True, mlp_bias=True)
    saved = {"target_modules": PROJECTIONS, "modules_to_save": ["embed_tokens", "lm_head"]}
    adapters = [
        tuned(tmp_path / "dora", model.model, 0, target_modules=EVERYTHING, use_dora=True),
        tuned(tmp_path / "saved", model.model, 1, **saved, lora_bias=True),
        tuned(
            tmp_path / "sparse",
            model.model,
            2,
            target_modules=["k_proj", "down_proj"],
            layers_to_transform=[1],
        ),
    ]
    with open_with_lora(model.path, **layout(device, tp=3, pp=2), max_loras=2, cpu_offload_gb=1) as llm:
        assert_mixed_batch_matches(llm, model.model, *adapters)


@pytest.mark.parametrize("family", ["phi3", "mixtral"])
def test_dora_on_fused_projections_and_on_experts(family, device, tmp_path):
    model = tiny_family(tmp_path / "model", family)
    if family == "phi3":
        names = ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"]
        adapter = tuned(tmp_path / "adapter", model.model, target_modules=names, use_dora=True)
    else:
        adapter = adapt_each_expert(tmp_path / "adapter", model.model, use_dora=True)
    with open_with_lora(model.path, **layout(device, tp=2), cpu_offload_gb=1) as llm:
        assert_mixed_batch_matches(llm, model.model, adapter)


def test_sampling_under_preemption_gives_one_ranks_tokens(llm, tiny, device):
    """The ranks read each other's last tokens before the front has seen them."""
    prompts = random_prompts(30, 9, 41, 3)
    params = SamplingParams(n=2, seed=3, top_p=0.9, presence_penalty=0.5, max_tokens=25, ignore_eos=True)
    tight = {"num_gpu_blocks_override": 9, "async_scheduling": True}
    with open_engine(tiny.path, **layout(device, tp=2), **tight) as split:
        assert tokens_of(generate(split, prompts, params)) == tokens_of(generate(llm, prompts, params))
        assert split.get_stats().num_preemptions > 0


def test_aborts_at_random_steps_of_a_pipeline_leave_the_others_alone(device, tmp_path):
    model, rng = tiny_family(tmp_path, "gemma2"), random.Random(0)
    params = scored(12, logprobs=5, output_kind=RequestOutputKind.CUMULATIVE)
    tight = {"num_gpu_blocks_override": 20, "max_num_batched_tokens": 32, "max_model_len": 128}
    with open_engine(model.path, **layout(device, pp=3), **tight) as llm:
        (replica,), most_in_flight = llm._front.loop.replicas, 0
        for seed in range(4):
            # The victims share their prefixes with the others.
            prompts = random_prompts(*rng.choices(range(1, 90), k=5), seed=seed)
            victims = [llm.stream(prompt, scored(30, logprobs=None)) for prompt in prompts]
            for victim in victims:
                next(victim)
            ends = []
            for output in llm.stream(prompts, params):
                ends += [output] * output.finished
                most_in_flight = max(most_in_flight, len(replica._asked))
                if victims and rng.random() < 0.2:
                    victims.pop(rng.randrange(len(victims))).close()
            for victim in victims:
                victim.close()
            assert list(map(len, tokens_of(ends))) == [12] * 5
            assert_matches(model.model, ends)
            assert_idle(llm)
        assert most_in_flight == 3


def test_counters_and_offloaded_bytes_add_up_over_the_ranks(tiny, device):
    budget = 100_000
    with open_engine(tiny.path, **layout(device, tp=2), cpu_offload_gb=budget / 2**30) as llm:
        assert all(0.75 * budget < rank.offloaded_bytes <= budget for rank in llm.plan.ranks)
        before = llm.get_counters()["streamed_bytes"]
        assert_matches(tiny.model, generate(llm, random_prompts(9), scored(1)))
        streamed = llm.get_counters()["streamed_bytes"] - before
        assert streamed == sum(rank.host_weights.token_link_bytes for rank in llm.plan.ranks) > 0


def test_a_rank_that_cannot_lock_memory_takes_the_graphs_from_all(tiny, device):
    """Otherwise one would pad a step that the other does not."""
    options = {"plugins": [hampered.__name__], "cpu_offload_gb": 1}
    with open_engine(tiny.path, **layout(device, tp=2), **options) as llm:
        assert [GRAPHS[device] in rank.fallbacks for rank in llm.plan.ranks] == [True, True]
        assert_matches(tiny.model, generate(llm, random_prompts(3, 4, 5), scored()))
