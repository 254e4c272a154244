"""The three sources of drafts, in whole engines."""

from collections import Counter
from functools import partial

import pytest

from engine import SamplingParams
from tests.lora.helpers import tuned
from tests.offload.helpers import gib_for
from tests.speculate.helpers import acceptance_of, count_accepted, endings_of, speculating, speculator_of
from tests.support.families import tiny_family
from tests.support.guard import guarded
from tests.support.reference import assert_idle, assert_matches, reference_logits
from tests.support.stalls import neither_compiling_nor_waiting
from tests.support.tiny import VOCAB_SIZE, TinyModel, generate, open_engine, random_prompts, scored

PROMPTS = random_prompts(1, 14, 70)
# So few tokens that n-grams come again.
FEW = [5, 6, 7]


@pytest.fixture(scope="module", params=["ngram", "draft_model", "self"])
def engine(request, tiny, sibling, device):
    with open_engine(tiny.path, device=device, **speculating(request.param, sibling)) as llm:
        yield llm
        assert_idle(llm)
        assert not speculator_of(llm)._tracks


@pytest.mark.parametrize("temperature", [0, 0.9])
def test_the_tokens_are_those_without_speculation(temperature, engine, llm, tiny):
    params = [
        scored(40, temperature=temperature, seed=3, **each)
        for each in ({}, {"allowed_token_ids": FEW}, {"repetition_penalty": 1.3})
    ]
    with neither_compiling_nor_waiting(engine.plan.device):
        outputs = generate(engine, PROMPTS, params)
    assert endings_of(outputs) == endings_of(generate(llm, PROMPTS, params))
    assert_matches(tiny.model, outputs)
    assert 0 < count_accepted(outputs) < engine.get_stats().draft_tokens


def test_sampling_keeps_its_distribution(engine, tiny):
    """The second and third tokens come from drafts. All 27 answers are held against transformers."""
    prompt, temperature, count = [5, 5, 6, 5, 7, 6, 6, 7, 7, 5, 5], 3.0, 1200
    chances, before = {(): 1.0}, engine.get_stats().num_drafts
    for _ in range(3):
        chances = {
            (*start, token): chance * float(share)
            for start, chance in chances.items()
            for token, share in zip(
                FEW,
                (reference_logits(tiny.model, [*prompt, *start])[-1, FEW].double() / temperature).softmax(0),
                strict=True,
            )
        }
    # No more at once than a step holds, for one that reads a prompt has no drafts.
    params = partial(SamplingParams, n=12, temperature=temperature, allowed_token_ids=FEW, max_tokens=3)
    outputs = [generate(engine, [prompt], params(seed=seed))[0] for seed in range(count // 12)]
    drawn = Counter(tuple(each.token_ids) for output in outputs for each in output.outputs)

    def chi_squared(shares):
        pairs = zip(chances, shares, strict=True)
        return sum((drawn[answer] - count * share) ** 2 / (count * share) for answer, share in pairs)

    assert engine.get_stats().num_drafts - before > max(count * 0.9, count_accepted(outputs))
    assert count_accepted(outputs) > count / 10
    # The 99.9th percentile with 26 degrees of freedom.
    assert chi_squared(chances.values()) < 54.05 < chi_squared([1 / 27] * 27)


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_a_model_that_drafts_for_itself_is_never_wrong(family, device, tmp_path):
    """So its own cache is sound: after a long prompt, behind a window, and with the sampler's noise."""
    model = tiny_family(tmp_path, family, max_position_embeddings=1024)
    options = speculating("draft_model", model.path) | {"async_scheduling": True, "max_num_seqs": 2}
    params = SamplingParams(max_tokens=31, seed=0, ignore_eos=True, n=2)
    with open_engine(model.path, device=device, **options) as llm:
        assert acceptance_of(llm, lambda: generate(llm, random_prompts(600, 3, 40), params)) == 1
        assert speculator_of(llm).draft_cache.kv.pool.census()[0] == 0
        # Others waited for a place meanwhile.
        assert llm.get_stats().accepted_draft_tokens > 6 * 20


def test_a_draft_model_that_is_wrong_at_times_leaves_nothing_stale(tiny, sibling, device):
    """Each draft is what that model would say to the same prompt."""
    with open_engine(tiny.path, device=device, **speculating("draft_model", sibling)) as llm:
        (output,) = generate(llm, PROMPTS[1:2], scored(50))
    tokens, end, expected = PROMPTS[1] + output.outputs[0].token_ids, len(PROMPTS[1]) + 1, 0
    guesses = reference_logits(type(tiny.model).from_pretrained(sibling), tokens).argmax(1).tolist()
    while end < len(tokens):
        run = 0
        while run < 5 and end + run + 1 < len(tokens) and guesses[end + run - 1] == tokens[end + run]:
            run += 1
        expected, end = expected + run, end + run + 1
    assert 5 < output.num_accepted_draft_tokens == expected < 40


def test_sequences_share_a_small_draft_cache_and_outgrow_it(tiny, llm, device):
    prompts, params = random_prompts(20, 30, 25, 90), scored(50)
    with open_engine(
        tiny.path, device=device, **speculating("draft_model", tiny.path, max_model_len=64)
    ) as engine:
        outputs = generate(engine, prompts, params)
        assert engine.get_stats().accepted_draft_tokens == engine.get_stats().draft_tokens > 0
        assert speculator_of(engine).draft_cache.kv.pool.census()[0] == 0
    assert endings_of(outputs) == endings_of(generate(llm, prompts, params))
    assert outputs[-1].num_accepted_draft_tokens == 0


def test_sequences_that_draft_in_turns_displace_each_other_and_the_proposer_is_told(tiny, llm, device):
    prompts, options = random_prompts(40, 41), speculating("draft_model", tiny.path, max_model_len=64)
    outcomes, turns = [], iter([(2, 0), (2, 0), (0, 2), (2, 0)])
    with open_engine(tiny.path, device=device, async_scheduling=False, **options) as engine:
        proposer = speculator_of(engine)._proposer
        proposer.propose = lambda tracks, room: next(turns, ())
        proposer.observe = lambda tracks, outcome: outcomes.append(outcome)
        outputs = generate(engine, prompts, scored(16))
    assert endings_of(outputs) == endings_of(generate(llm, prompts, scored(16)))
    assert [output.num_accepted_draft_tokens for output in outputs] == [6, 2]
    assert [outcome.has_caught_up for outcome in outcomes[:5]] == [True, False, True, True, False]
    assert all(0 < outcome.draft_seconds < outcome.seconds for outcome in outcomes[:4])


def test_more_sequences_than_a_draft_model_takes(tiny, device):
    options = speculating("draft_model", tiny.path, num_speculative_tokens=1, max_model_len=2048)
    limits = {"max_num_seqs": 160, "max_num_batched_tokens": 256, "num_gpu_blocks_override": 160}
    with open_engine(tiny.path, device=device, enforce_eager=True, **limits, **options) as engine:
        outputs = generate(engine, random_prompts(*[2] * 70), SamplingParams(max_tokens=3, ignore_eos=True))
    assert count_accepted(outputs) == 64


def test_a_draft_model_that_overflows_drafts_nothing(tiny, llm, device, tmp_path):
    broken = TinyModel(tmp_path)
    broken.model.model.norm.weight.data.fill_(float("inf"))
    broken.model.save_pretrained(tmp_path)
    with open_engine(tiny.path, device=device, **speculating("draft_model", tmp_path)) as engine:
        assert endings_of(generate(engine, PROMPTS, scored(6))) == endings_of(
            generate(llm, PROMPTS, scored(6))
        )
        assert engine.get_stats().draft_tokens == 0


@pytest.mark.parametrize("vocab_size", [VOCAB_SIZE - 100, VOCAB_SIZE + 100])
def test_a_draft_model_may_pad_its_vocabulary_otherwise(vocab_size, tiny, llm, device, tmp_path):
    small = TinyModel(tmp_path, vocab_size=vocab_size)
    params = [
        scored(12, repetition_penalty=1.2),
        scored(12, allowed_token_ids=[VOCAB_SIZE - 1]),
        scored(12, allowed_token_ids=[9]),
    ]
    with open_engine(tiny.path, device=device, **speculating("draft_model", small.path)) as engine:
        outputs = generate(engine, PROMPTS, params)
    assert endings_of(outputs) == endings_of(generate(llm, PROMPTS, params))
    assert [bool(each.num_accepted_draft_tokens) for each in outputs[1:]] == [vocab_size > VOCAB_SIZE, True]


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_self_drafts_have_their_adapter_and_use_no_link(family, device, tmp_path):
    model = tiny_family(tmp_path / "base", family)
    adapter = tuned(tmp_path / "adapter", model.model)
    options = speculating("self", bits=8) | {"enable_lora": True, "max_num_seqs": 2, "cpu_compute_share": 0.4}
    options["cpu_offload_gb"] = gib_for(model.path, 0.8)
    with guarded(device) as guard, open_engine(model.path, device=device, plugins=guard, **options) as llm:
        before = llm.get_counters()["streamed_bytes"]
        outputs = llm.generate(PROMPTS[:2], scored(25), lora_request=[adapter.request, None], use_tqdm=False)
        streamed, totals = llm.get_counters()["streamed_bytes"] - before, llm.get_stats()
    assert_matches(adapter.model, outputs[:1])
    assert_matches(model.model, outputs[1:])
    assert min(output.num_accepted_draft_tokens for output in outputs) > 15
    assert streamed <= 1.01 * totals.num_steps * llm.plan.host_weights.step_link_bytes


def test_left_to_itself_it_gives_the_same_tokens(tiny, llm, device):
    params = scored(60, allowed_token_ids=FEW[:1])
    with open_engine(tiny.path, device=device, speculative_config={"method": "ngram"}) as engine:
        outputs = generate(engine, PROMPTS[:1], params)
    assert endings_of(outputs) == endings_of(generate(llm, PROMPTS[:1], params))
    assert count_accepted(outputs)


def test_past_the_given_batch_size_there_are_no_drafts(tiny):
    with open_engine(tiny.path, **speculating("ngram", disable_by_batch_size=2)) as engine:
        runs = [generate(engine, PROMPTS[:size], scored(12, allowed_token_ids=[5])) for size in (2, 3)]
    assert [bool(count_accepted(outputs)) for outputs in runs] == [True, False]
