"""Sampling, against transformers' logits processors."""

import math
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import generation

from engine import SamplingParams
from tests.support.reference import FLOAT32_TOLERANCE, assert_matches, reference_logits
from tests.support.tiny import VOCAB_SIZE, TinyModel, generate, open_engine, random_prompts, scored, tokens_of
from tests.support.tokenizers import END_OF_TURN, EOS

(PROMPT,) = random_prompts(20)


@pytest.fixture(scope="module")
def processed_llm(tiny, device):
    with open_engine(
        tiny.path, device=device, logprobs_mode="processed_logprobs", async_scheduling=True
    ) as llm:
        yield llm


def penalize(presence, frequency):
    def process(token_ids, logits):
        counts = torch.bincount(token_ids[0, len(PROMPT) :], minlength=VOCAB_SIZE)
        return logits - presence * (counts > 0) - frequency * counts

    return process


BIAS = {5: 6.0, 77: -3.0, PROMPT[0]: 4.0}
PIPELINES = {
    "temperature": ({"temperature": 0.6}, [generation.TemperatureLogitsWarper(0.6)]),
    "top_k": ({"top_k": 7}, [generation.TopKLogitsWarper(7)]),
    "top_k of one": ({"top_k": 1}, [generation.TopKLogitsWarper(1)]),
    "top_p": ({"top_p": 0.6}, [generation.TopPLogitsWarper(0.6)]),
    "min_p": ({"min_p": 0.2}, [generation.MinPLogitsWarper(0.2)]),
    "allowed": (
        {"allowed_token_ids": [9, 4, 200, 9]},
        [generation.PrefixConstrainedLogitsProcessor(lambda *_: [4, 9, 200], 1)],
    ),
    "min_tokens": (
        {"min_tokens": 5, "stop_token_ids": [8], "ignore_eos": False},
        [generation.MinNewTokensLengthLogitsProcessor(len(PROMPT), 5, [EOS, END_OF_TURN, 8])],
    ),
    "everything": (
        {
            "logit_bias": BIAS,
            "repetition_penalty": 1.4,
            "presence_penalty": -0.5,
            "frequency_penalty": 0.3,
            "temperature": 1.3,
            "min_p": 0.01,
            "top_k": 50,
            "top_p": 0.9,
        },
        [
            generation.SequenceBiasLogitsProcessor([[[token], bias] for token, bias in BIAS.items()]),
            generation.RepetitionPenaltyLogitsProcessor(1.4),
            penalize(-0.5, 0.3),
            generation.TemperatureLogitsWarper(1.3),
            generation.MinPLogitsWarper(0.01),
            generation.TopKLogitsWarper(50),
            generation.TopPLogitsWarper(0.9),
        ],
    ),
}


def test_each_request_of_a_mixed_batch_draws_from_the_distribution_it_asked_for(processed_llm, tiny):
    params = [scored(14, **{"temperature": 1, "seed": 1, **values}) for values, _ in PIPELINES.values()]
    outputs = generate(processed_llm, [PROMPT] * len(params), params)
    for (name, (_, processors)), output in zip(PIPELINES.items(), outputs, strict=True):
        tokens = PROMPT + output.outputs[0].token_ids
        logits = reference_logits(tiny.model, tokens)
        for position, reported in enumerate(output.outputs[0].logprobs, start=len(PROMPT)):
            expected = logits[position - 1 : position]
            for process in processors:
                expected = process(torch.tensor([tokens[:position]]), expected)
            actual = torch.tensor([reported[token].logprob for token in range(VOCAB_SIZE)])
            torch.testing.assert_close(
                actual, expected[0].log_softmax(0), atol=FLOAT32_TOLERANCE, rtol=0, msg=name
            )
            assert actual[tokens[position]].isfinite(), name


def test_draws_follow_the_distribution(llm, tiny):
    (output,) = generate(
        llm, PROMPT[:3], SamplingParams(n=3000, max_tokens=1, temperature=1.5, top_k=8, seed=0)
    )
    top = (reference_logits(tiny.model, PROMPT[:3])[-1] / 1.5).topk(8)
    counts = Counter(completion.token_ids[0] for completion in output.outputs)
    assert set(counts) == set(top.indices.tolist())
    observed, expected = (
        torch.tensor([counts[token] for token in top.indices.tolist()]),
        3000 * top.values.softmax(0),
    )
    # The 99.9th percentile of chi-squared with 7 degrees of freedom.
    assert ((observed - expected) ** 2 / expected).sum() < 24.3


def test_noise_is_fresh_at_every_position(llm):
    params = SamplingParams(temperature=1e9, max_tokens=200, ignore_eos=True, seed=0)
    # 200 uniform draws from 331 tokens give about 150 different ones.
    assert 130 < len(set(*tokens_of(generate(llm, PROMPT, params)))) < 170


def test_a_seed_fixes_the_tokens_whatever_runs_beside_it(llm):
    def seeded(seed):
        return SamplingParams(seed=seed, max_tokens=12, ignore_eos=True)

    (alone,) = tokens_of(generate(llm, PROMPT, seeded(2**64 - 1)))
    crowd = tokens_of(generate(llm, [PROMPT] * 5, [seeded(s) for s in (None, -(2**63), 2**64 - 1, None, -1)]))
    assert crowd[2] == alone
    assert len(set(map(tuple, crowd))) == 5


def test_the_engines_seed_fixes_unseeded_requests(tiny):
    def run(seed):
        with open_engine(tiny.path, seed=seed) as llm:
            return tokens_of(generate(llm, [PROMPT] * 2, SamplingParams(ignore_eos=True)))

    assert run(1) == run(1) != run(2)
    assert run(None) != run(None)


def test_extreme_settings_act_as_greedy_and_neighbours_never_notice(llm):
    neighbour = SamplingParams(seed=5, top_p=0.9, ignore_eos=True)
    greedy, alone = (tokens_of(generate(llm, PROMPT, p))[0] for p in (scored(16), neighbour))
    extremes = [{"temperature": 1e-300}, {"temperature": 1e-7}, {"top_p": 1e-300}, {"top_k": 1}, {"min_p": 1}]
    wild = SamplingParams(temperature=1e300, top_k=10**30, min_p=0.5, ignore_eos=True)
    params = [*(SamplingParams(**values, ignore_eos=True) for values in extremes), neighbour, wild]
    *tokens, wild_tokens = tokens_of(generate(llm, [PROMPT] * len(params), params))
    assert tokens == [greedy] * len(extremes) + [alone]
    assert len(wild_tokens) == 16


def test_a_request_whose_logits_are_not_finite_fails_alone_and_poisons_no_prefix(tmp_path, device):
    tiny, fatal = TinyModel(tmp_path), next(token for token in range(3, VOCAB_SIZE) if token not in PROMPT)
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"][fatal] = torch.inf
    save_file(tensors, tmp_path / "model.safetensors")
    with open_engine(tmp_path, device=device) as llm:
        bad, good = generate(llm, [[*PROMPT, fatal], PROMPT[:9]], scored(3))
        assert_matches(tiny.model, [good, *generate(llm, PROMPT, scored(3))])
    (failed,) = bad.outputs
    assert (failed.finish_reason, failed.token_ids, failed.logprobs) == ("error", [], [])
    assert "not finite" in failed.stop_reason


def test_a_request_that_rules_out_every_token_says_so_and_costs_others_nothing(llm):
    letter = llm.get_tokenizer().convert_tokens_to_ids("z")
    generate(llm, PROMPT, scored())
    params = [
        SamplingParams(allowed_token_ids=[letter], bad_words="zz"),
        scored(2, logit_bias={7: 1e300}, repetition_penalty=1e-300),
    ]
    stuck, huge = (output.outputs[0] for output in generate(llm, ["a", "a"], params))
    assert (stuck.text, stuck.finish_reason, huge.finish_reason) == ("z", "error", "length")
    assert "ruled out" in stuck.stop_reason
    assert generate(llm, PROMPT, scored())[0].num_cached_tokens > 0


@pytest.mark.parametrize("mode", ["raw_logprobs", "raw_logits", "processed_logits"])
def test_logprobs_modes(mode, tiny):
    params = scored(1, temperature=0.5, logit_bias={3: 2.0})
    with open_engine(tiny.path, logprobs_mode=mode) as llm:
        (reported,) = generate(llm, PROMPT, params)[0].outputs[0].logprobs
    logits = reference_logits(tiny.model, PROMPT)[-1]
    expected = {"raw_logprobs": logits.log_softmax(0), "raw_logits": logits, "processed_logits": logits * 2}[
        mode
    ]
    for token, bias in ((3, 4.0), (4, 0.0)):
        shift = bias if mode == "processed_logits" else 0
        assert reported[token].logprob == pytest.approx(expected[token].item() + shift, abs=FLOAT32_TOLERANCE)


def test_logprobs_hold_the_actual_token_the_best_and_the_named_ones_with_their_ranks(llm, tiny):
    shared = {"temperature": 5, "seed": 1, "max_tokens": 5, "ignore_eos": True}
    asks = [{"logprobs": 0}, {"logprobs": 3, "prompt_logprobs": 2}, {"logprob_token_ids": [17, 330]}, {}]
    *outputs, plain = generate(llm, [PROMPT] * 4, [SamplingParams(**shared, **ask) for ask in asks])
    assert (plain.prompt_logprobs, plain.outputs[0].logprobs, plain.outputs[0].cumulative_logprob) == (
        None,
    ) * 3

    tokens = PROMPT + plain.outputs[0].token_ids
    order = reference_logits(tiny.model, tokens).argsort(1, descending=True).tolist()

    def check(reported, position, num_top, named=()):
        ranked = order[position - 1]
        assert next(iter(reported)) == tokens[position]
        wanted = {tokens[position], *named, *ranked[:num_top]}
        assert {token: entry.rank for token, entry in reported.items()} == {
            t: ranked.index(t) + 1 for t in wanted
        }
        for token, entry in reported.items():
            assert entry.decoded_token == tiny.tokenizer.decode([token])

    for ask, output in zip(asks, outputs, strict=False):
        (completion,) = output.outputs
        for position, reported in enumerate(completion.logprobs, start=len(PROMPT)):
            check(reported, position, ask.get("logprobs", 0), ask.get("logprob_token_ids", ()))
        chosen = [
            entry[t].logprob for entry, t in zip(completion.logprobs, completion.token_ids, strict=True)
        ]
        assert math.isclose(completion.cumulative_logprob, sum(chosen))
    assert outputs[1].prompt_logprobs[0] is None
    for position in range(1, len(PROMPT)):
        check(outputs[1].prompt_logprobs[position], position, 2)


def test_bad_words_are_never_completed_with_or_without_a_space(llm):
    tokenizer = llm.get_tokenizer()
    letters = tokenizer.encode("zq ", add_special_tokens=False)
    assert len(letters) == 3

    def text(**values):
        params = SamplingParams(allowed_token_ids=letters, temperature=9, max_tokens=150, seed=0, **values)
        return generate(llm, PROMPT, params)[0].outputs[0].text

    assert "zqz" in text()
    censored = text(bad_words=["zqz"])
    assert "zqz" not in censored
    assert "zq" in censored and "qz" in censored
    assert "q" not in text(bad_words=["q"])
