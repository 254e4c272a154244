"""Whatever path a sequence takes through scheduler and cache, it gets a cold run's logits."""

import random

import pytest

from engine import RequestError, SamplingParams
from tests.support.reference import assert_idle, assert_matches, poison_pool, scheduler_of
from tests.support.tiny import BLOCK_SIZE, generate, open_engine, random_prompts, scored, tokens_of

both_loops = pytest.mark.parametrize("overlap", [False, True], ids=["serial", "overlapped"])


@pytest.mark.parametrize("length", [2 * BLOCK_SIZE - 1, 2 * BLOCK_SIZE, 2 * BLOCK_SIZE + 1])
def test_a_prompt_at_the_edge_of_its_blocks_sent_twice_beside_a_cold_one(length, llm, tiny):
    prompt, cold = random_prompts(length, length, seed=length)
    first = generate(llm, prompt, scored())
    again = generate(llm, [prompt, cold, prompt], scored())
    reused = (length - 1) // BLOCK_SIZE * BLOCK_SIZE
    assert [output.num_cached_tokens for output in first + again] == [0, reused, 0, reused]
    assert_matches(tiny.model, first + again)


def test_generated_tokens_are_cached_for_the_next_turn(llm, tiny):
    (first,) = generate(llm, random_prompts(5, seed=1), scored(2 * BLOCK_SIZE))
    (second,) = generate(llm, first.prompt_token_ids + first.outputs[0].token_ids, scored())
    assert second.num_cached_tokens == 2 * BLOCK_SIZE
    assert_matches(tiny.model, [second])


def test_salts_resets_and_the_switch_keep_prefixes_apart(cpu_llm, tiny):
    (ids,) = random_prompts(40)

    def cached(llm, **salt):
        return generate(llm, {"prompt_token_ids": ids, **salt}, scored(1))[0].num_cached_tokens

    assert [cached(cpu_llm), cached(cpu_llm, cache_salt="a"), cached(cpu_llm, cache_salt="a")] == [0, 0, 32]
    assert cpu_llm.reset_prefix_cache()
    assert [cached(cpu_llm), cached(cpu_llm)] == [0, 32]
    with open_engine(tiny.path, enable_prefix_caching=False) as llm:
        assert [cached(llm), cached(llm)] == [0, 0]


@pytest.mark.parametrize("aborts_before", ["forward", "sample", "collect"])
def test_a_request_aborted_mid_step_leaves_nothing_behind_in_a_pool_of_nan(
    aborts_before, tiny, device, monkeypatch
):
    (prompt,) = random_prompts(100)
    with open_engine(tiny.path, device=device, async_scheduling=True, max_num_batched_tokens=40) as llm:
        poison_pool(llm)
        loop = llm._front.loop
        call = getattr(loop.replicas[0].worker, aborts_before)

        def abort_then_call(*arguments):
            loop.abort([choice.request for choice in loop.replicas[0].scheduler.running])
            return call(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(loop.replicas[0].worker, aborts_before, abort_then_call)
            assert generate(llm, prompt, scored())[0].outputs[0].finish_reason == "abort"
        assert_matches(tiny.model, generate(llm, prompt, scored()))
        assert_idle(llm)


def test_a_request_that_can_never_fit_is_refused_and_the_next_one_completes(tiny, caplog):
    with open_engine(tiny.path, num_gpu_blocks_override=3) as llm:
        assert "max_model_len is 48" in caplog.text
        too_long, fitting = random_prompts(48, 40)
        with pytest.raises(RequestError, match=r"^This model's maximum context length is 48 .* KV cache"):
            generate(llm, too_long, scored())
        (output,) = generate(llm, fitting, scored(max_tokens=8192))
    assert (len(output.outputs[0].token_ids), output.outputs[0].finish_reason) == (8, "length")
    assert_matches(tiny.model, [output])


@both_loops
@pytest.mark.parametrize("caching", [False, True], ids=["recomputed", "cached"])
def test_seeded_requests_with_penalties_survive_preemption(overlap, caching, llm, tiny, device):
    prompts = random_prompts(9, 14, 3, 21, 5, 17, 2, 11, 8, 1)
    shared = {"presence_penalty": 0.7, "frequency_penalty": 0.4, "repetition_penalty": 1.3, "top_p": 0.95}
    params = [
        scored(60, temperature=0.9, seed=seed, prompt_logprobs=1, logprobs=2, **shared) for seed in range(10)
    ]
    options = {"async_scheduling": overlap, "enable_prefix_caching": caching, "max_num_batched_tokens": 19}
    with open_engine(tiny.path, device=device, num_gpu_blocks_override=8, **options) as cramped:
        poison_pool(cramped)
        outputs = generate(cramped, prompts, params)
        assert scheduler_of(cramped).num_preemptions > 3
        assert_idle(cramped)
    assert tokens_of(outputs) == tokens_of(generate(llm, prompts, params))
    assert_matches(tiny.model, outputs, with_prompts=True)


@both_loops
def test_random_arrivals_and_aborts_leave_the_others_alone(overlap, tiny, device):
    rng = random.Random(1)
    stems = random_prompts(90, 90)
    options = {"async_scheduling": overlap, "long_prefill_token_threshold": 37, "num_gpu_blocks_override": 24}
    with open_engine(tiny.path, device=device, **options) as llm:
        poison_pool(llm)
        streams, finished = [], []
        while len(finished) < 40:
            if len(streams) < 12:
                prompt = rng.choice(stems)[: rng.randint(1, 90)]
                params = scored(
                    rng.randint(1, 30), temperature=1, logprobs=3, ignore_eos=False, output_kind=0
                )
                streams.append(llm.stream(prompt, params))
            stream = rng.choice(streams)
            output = next(stream)
            finished += [output] * output.finished
            if output.finished or rng.random() < 0.03:
                stream.close()
                streams.remove(stream)
        for stream in streams:
            stream.close()
        assert_idle(llm)
    assert_matches(tiny.model, finished)


def test_completions_of_one_prompt_differ_and_are_each_right(llm, tiny):
    params = SamplingParams(n=5, seed=3, max_tokens=8, logprobs=2, prompt_logprobs=0, ignore_eos=True)
    (output,) = generate(llm, random_prompts(50, seed=9), params)
    completions = output.outputs
    assert [completion.index for completion in completions] == list(range(5))
    assert len({tuple(completion.token_ids) for completion in completions}) == 5
    for completion in completions:
        output.outputs = [completion]
        assert_matches(tiny.model, [output])
