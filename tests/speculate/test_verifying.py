"""Whatever is proposed, the output is that of an engine without speculation."""

import pytest
import torch

from engine import RequestOutputKind, SamplingParams
from tests.speculate.helpers import count_accepted, endings_of, speculator_of
from tests.structured.schemas import SCHEMAS
from tests.support.families import tiny_family
from tests.support.plugins.seer import Seer
from tests.support.reference import FLOAT32_TOLERANCE, assert_idle, assert_matches, poison_pool, scheduler_of
from tests.support.stalls import neither_compiling_nor_waiting
from tests.support.tiny import VOCAB_SIZE, TinyModel, generate, open_engine, random_prompts, scored
from tests.support.tokenizers import byte_level_tokenizer

PROMPTS = random_prompts(1, 14, 33)
FEW = [5, 6, 7, 40, 41]
CASES = {
    "greedy": {"temperature": 0},
    "sampled": {"n": 3, "temperature": 1.2},
    "filters": {"top_k": 30, "top_p": 0.8, "min_p": 0.02},
    "penalties": {
        "allowed_token_ids": list(range(3, 20)),
        "repetition_penalty": 1.5,
        "presence_penalty": 0.7,
        "frequency_penalty": 0.4,
        "logit_bias": {9: 3.0},
    },
    "stop token": {"allowed_token_ids": FEW, "stop_token_ids": [6], "min_tokens": 9, "n": 3},
    "stop string": {"structured_outputs": {"regex": "[abc]{60}"}, "stop": ["abca", "cbb"], "n": 3},
    "bad words": {"structured_outputs": {"regex": "[xq]{50}"}, "bad_words": ["xxq"]},
    "schema": {"structured_outputs": {"json": SCHEMAS["union"], "whitespace_pattern": " "}, "n": 2},
    "choice": {"structured_outputs": {"choice": ["one or two", "one or three", "one"]}, "n": 4},
    "logprobs": {"logprobs": 3, "prompt_logprobs": 2, "logprob_token_ids": None, "stop_token_ids": FEW},
}


def params_for(case, **changes):
    return SamplingParams(**{"max_tokens": 45, "seed": 1, **CASES[case], **changes})


@pytest.fixture(scope="module", params=[False, True], ids=["serial", "overlapped"])
def guessing(request, tiny, device):
    seer = Seer(VOCAB_SIZE)
    with open_engine(
        tiny.path, device=device, async_scheduling=request.param, plugins=[seer.as_plugin()]
    ) as llm:
        poison_pool(llm)
        yield llm, seer
        assert_idle(llm)


def logprobs_of(output):
    rows = [*(output.prompt_logprobs or ()), *(row for each in output.outputs for row in each.logprobs or ())]
    return [{token_id: entry.logprob for token_id, entry in (row or {}).items()} for row in rows]


def assert_same(outputs, expected):
    assert endings_of(outputs) == endings_of(expected)
    for output, other in zip(outputs, expected, strict=True):
        for found, values in zip(logprobs_of(output), logprobs_of(other), strict=True):
            assert found == pytest.approx(values, abs=FLOAT32_TOLERANCE)


@pytest.mark.parametrize("case", CASES)
def test_the_output_is_the_same(case, guessing, llm):
    engine, seer = guessing
    seer.foresee(expected := generate(llm, PROMPTS, params_for(case)))
    outputs = generate(engine, PROMPTS, params_for(case))
    assert_same(outputs, expected)
    assert count_accepted(outputs) > 5


def test_requests_of_all_kinds_share_a_step(guessing, llm):
    engine, seer = guessing
    prompts, params = random_prompts(*range(2, 2 + len(CASES)), seed=1), list(map(params_for, CASES))
    seer.foresee(expected := generate(llm, prompts, params))
    with neither_compiling_nor_waiting(engine.plan.device):
        outputs = generate(engine, prompts, params)
    assert_same(outputs, expected)
    assert sum(bool(output.num_accepted_draft_tokens) for output in outputs) > len(CASES) / 2


def test_a_stream_and_the_counts_add_up(guessing, llm):
    engine, seer = guessing
    params = params_for("greedy", ignore_eos=True, output_kind=RequestOutputKind.DELTA)
    seer.foresee(expected := generate(llm, PROMPTS[1:2], params_for("greedy", ignore_eos=True)))
    before, seer.outcomes = engine.get_stats(), []
    deltas = list(engine.stream(PROMPTS[1:2], params))
    after, accepted = engine.get_stats(), deltas[-1].num_accepted_draft_tokens
    assert "".join(delta.outputs[0].text for delta in deltas) == expected[0].outputs[0].text
    assert (
        after.generated_tokens - before.generated_tokens
        == 45
        == after.num_steps - before.num_steps + accepted
    )
    assert after.accepted_draft_tokens - before.accepted_draft_tokens == accepted > 0
    verdicts = [verdict for outcome in seer.outcomes for verdict in outcome.verdicts]
    assert sum(verdict.num_accepted for verdict in verdicts) == accepted
    assert after.draft_tokens - before.draft_tokens == sum(verdict.num_drafted for verdict in verdicts)
    assert all(each.is_rejected == (each.num_accepted < each.num_drafted) for each in verdicts[:-1])
    assert any(each.is_rejected for each in verdicts[:-1])


def test_a_step_that_waited_in_vain_for_a_draft_is_not_plain(guessing, monkeypatch):
    (engine, seer), asked = guessing, []
    monkeypatch.setattr(seer, "propose", lambda tracks, room: asked.append(room) or [[5]] * (len(asked) == 6))
    seer.outcomes = []
    generate(engine, PROMPTS[:1], scored(12))
    (odd,) = [outcome for outcome in seer.outcomes[1:] if not outcome.is_plain]
    assert bool(odd.verdicts) != speculator_of(engine)._overlaps


def test_a_later_turn_reuses_what_drafts_have_written(guessing, llm, tiny):
    engine, seer = guessing
    prompts = random_prompts(5, seed=7)
    seer.foresee(generate(llm, prompts, scored(60)))
    (first,) = generate(engine, prompts, scored(60))
    (second,) = generate(engine, [prompts[0] + first.outputs[0].token_ids], scored())
    assert (second.num_cached_tokens, first.num_accepted_draft_tokens > 20) == (64, True)
    assert_matches(tiny.model, [first, second])


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "phi3", "qwen3_moe"])
def test_windows_experts_and_a_change_of_rope_in_a_tight_cache(family, device, tmp_path):
    model, seer = tiny_family(tmp_path, family), Seer(VOCAB_SIZE)
    options = {"num_gpu_blocks_override": 11, "max_num_batched_tokens": 24, "max_num_seqs": 3}
    options["async_scheduling"] = False
    with open_engine(model.path, device=device, plugins=[seer.as_plugin()], **options) as engine:
        seer.foresee(blind := generate(engine, PROMPTS, scored(70)))
        engine.reset_prefix_cache()
        outputs = generate(engine, PROMPTS, scored(70))
        assert_idle(engine)
        assert scheduler_of(engine).num_preemptions or family != "phi3"
    assert count_accepted(outputs) > 60 > 10 * count_accepted(blind)
    assert_same(outputs, blind)
    assert_matches(model.model, outputs)


def test_a_wrong_guess_that_overflows_fails_nothing(device, tmp_path):
    model, seer, poison = TinyModel(tmp_path), Seer(VOCAB_SIZE), 3
    model.model.model.embed_tokens.weight.data[poison] = torch.inf
    model.model.save_pretrained(tmp_path)
    prompts, params = [[9, 8, 7], [6] * 15], scored(40, logit_bias={poison: -100})
    with open_engine(model.path, device=device, plugins=[seer.as_plugin()]) as engine:
        seer.guess = lambda known: []
        seer.foresee(expected := generate(engine, prompts, params))
        seer.guess = lambda known: [*seer.future_of(known)[: len(known) % 7], poison, VOCAB_SIZE, -5]
        for _ in "first", "from the prefix cache":
            assert_same(generate(engine, prompts, params), expected)
        (failed,) = generate(engine, prompts[:1], scored(9, allowed_token_ids=[poison]))
        assert_idle(engine)
    assert (failed.outputs[0].token_ids, failed.outputs[0].finish_reason) == ([poison], "error")


def test_steps_that_read_prompts_keep_their_overlap(tiny):
    seer = Seer(VOCAB_SIZE)
    options = {"async_scheduling": True, "max_num_seqs": 8, "max_num_batched_tokens": 16}
    with open_engine(tiny.path, plugins=[seer.as_plugin()], **options) as engine:
        replica, overlapped = engine._front.loop.replicas[0], []
        forward = replica.worker.forward
        replica.worker.forward = lambda step: overlapped.append(replica.has_steps) or forward(step)
        generate(engine, random_prompts(16, 15, 14, 13), scored(30))
    assert overlapped[:4] == [False, True, True, True] and not all(overlapped[4:])


def test_a_draft_may_run_from_thinking_into_the_grammar(tiny, tmp_path):
    seer, tokenizer = Seer(VOCAB_SIZE), byte_level_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save_pretrained(tmp_path)
    closer = tokenizer.convert_tokens_to_ids("</think>")
    constraint = {"structured_outputs": {"regex": "[a-f]{12}"}, "logit_bias": {closer: 4}}
    params = SamplingParams(n=6, seed=0, max_tokens=90, **constraint)
    with open_engine(
        tiny.path, tokenizer=tmp_path, reasoning_parser="qwen3", plugins=[seer.as_plugin()]
    ) as llm:
        seer.guess = lambda known: []
        seer.foresee(expected := generate(llm, "a<think>", params))
        seer.guess = seer.future_of
        outputs = generate(llm, "a<think>", params)
    assert_same(outputs, expected)
    assert (
        sum(each.finish_reason == "stop" and closer in each.token_ids[2:] for each in outputs[0].outputs) > 2
    )
    assert count_accepted(outputs) > 60
