"""The Triton sampling kernels against the reference."""

import itertools

import pytest
import torch

from engine.kernels import reference
from tests.kernels.batches import randn

VOCAB_SIZE = 20_003
# Temperature, min_p, top_k, top_p.
FILTERS = [
    (1.0, 0.0, 0, 1.0),
    (0.0, 0.5, 5, 0.5),
    (0.7, 0.05, 0, 1.0),
    (1.0, 1.0, 7, 0.9),
    (1.0, 0.0, 1, 1.0),
    (1.0, 0.0, 15_000, 1.0),
    (1.0, 0.0, 2**31 - 1, 1.0),
    (1.0, 0.0, 0, 1e-9),
    (1e-42, 0.0, 0, 0.5),
    (0.6, 0.0, 0, 0.9),
    (5.0, 0.0, 0, 0.4),
    (1.3, 0.001, 50, 0.83),
]
SHAPES = {
    "peaked": lambda x: 4 * x,
    "flat": lambda x: x / 100,
    "far from zero": lambda x: 3 * x - 200,
    "rounded": lambda x: (2 * x).bfloat16().float(),
    "few values": lambda x: x.round(),
    "masked": lambda x: x.masked_fill(x < 3, -torch.inf),
    "masked by a finite value": lambda x: x.masked_fill(x < 1, torch.finfo().min),
}


def noise_keys(rows):
    return torch.randint(-(2**31), 2**31, (rows, 2), generator=torch.Generator().manual_seed(0)).int()


def check_cutoffs(kernels, logits, temperature, min_p, top_k, top_p):
    def kept(cutoffs):
        return (logits >= cutoffs[:, None]).sum(1)

    def expected(slack):
        share = None if top_p is None else torch.where(top_p < 1, top_p.double() * (1 + slack), 1)
        return kept(reference.cutoffs(logits.double(), temperature, min_p, top_k, share))

    # Sums in float32 may put the boundary of top-p on either side of a token that lies right on it.
    actual = kept(kernels.cutoffs(logits, temperature, min_p, top_k, top_p))
    assert actual.tolist() == actual.clamp(expected(-1e-6), expected(1e-6)).tolist()


def filter_columns():
    temperature, min_p, top_k, top_p = (torch.tensor(column) for column in zip(*FILTERS, strict=True))
    return temperature, min_p, top_k.int(), top_p


@pytest.mark.parametrize("shape", SHAPES)
def test_cutoffs(triton_sampler, shape):
    check_cutoffs(triton_sampler, SHAPES[shape](randn(len(FILTERS), VOCAB_SIZE)), *filter_columns())


@pytest.mark.parametrize(("has_top_k", "has_top_p"), list(itertools.product([False, True], repeat=2)))
def test_cutoffs_with_absent_filters(triton_sampler, has_top_k, has_top_p):
    temperature, min_p, top_k, top_p = filter_columns()
    top_k, top_p = top_k if has_top_k else None, top_p if has_top_p else None
    check_cutoffs(triton_sampler, 3 * randn(len(FILTERS), 100), temperature, min_p, top_k, top_p)


@pytest.mark.parametrize("vocab_size", [3, VOCAB_SIZE])
def test_draw(triton_sampler, vocab_size):
    logits, temperature = 2 * randn(24, vocab_size), torch.tensor([0.0, 0.5, 1.0, 30.0]).repeat(6)
    cutoffs = torch.where(torch.arange(24) % 3 == 0, logits.amax(1) - 2, -torch.inf)
    arguments = logits, temperature, cutoffs, noise_keys(24)
    torch.testing.assert_close(triton_sampler.draw(*arguments), reference.draw(*arguments), rtol=0, atol=0)


def test_greedy_takes_the_first_maximum(triton_sampler):
    logits = torch.full((2, VOCAB_SIZE), -1.0)
    logits[0, [5000, 5001, 19_000]] = torch.tensor([-0.0, 0.0, 0.0])
    tokens = triton_sampler.draw(logits, torch.zeros(2), torch.full((2,), -torch.inf), noise_keys(2))
    assert tokens.tolist() == [5000, 0]


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_broken_rows_give_no_token(triton_sampler, temperature):
    logits, ones = randn(5, VOCAB_SIZE), torch.ones(5)
    logits[0, -1], logits[1, 9000], logits[2], logits[3] = torch.nan, torch.inf, -torch.inf, torch.nan
    logits[4, 77] = 100
    cutoffs = triton_sampler.cutoffs(logits, temperature * ones, ones / 100, 20 * ones.int(), ones / 2)
    assert triton_sampler.draw(logits, temperature * ones, cutoffs, noise_keys(5)).tolist() == [-1] * 4 + [77]
