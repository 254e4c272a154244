import itertools

import pytest
import torch

from engine.kernels import cpu, reference


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def make_logits(kind, rows, size):
    logits = 3 * torch.randn(rows, size)
    if kind == "tied":
        return logits.round()
    if kind == "masked":
        logits[:, 1:].masked_fill_(torch.rand(rows, size - 1) < 0.9, -torch.inf)
    return logits - 40 if kind == "negative" else logits


def make_keys(rows):
    return torch.randint(-(1 << 31), 1 << 31, (rows, 2), dtype=torch.int32)


@pytest.mark.parametrize("kind", ["plain", "tied", "masked", "negative"])
@pytest.mark.parametrize("size", [1, 13, 5003])
@pytest.mark.parametrize(("has_top_k", "has_top_p"), list(itertools.product([False, True], repeat=2)))
def test_cutoffs_keep_the_tokens_that_the_reference_keeps(kind, size, has_top_k, has_top_p):
    settings = itertools.product([0, 0.3, 1.7], [0, 0.02, 1], [0, 1, 7, 900, 10**6], [0, 0.37, 0.93, 1])
    temperature, min_p, top_k, top_p = torch.tensor(list(settings)).T.contiguous()
    logits = make_logits(kind, len(temperature), size)
    filters = temperature, min_p, top_k.int() if has_top_k else None, top_p if has_top_p else None
    expected = reference.cutoffs(logits.double(), *filters)
    assert torch.equal(logits >= cpu.cutoffs(logits, *filters)[:, None], logits >= expected[:, None])


@pytest.mark.parametrize("kind", ["plain", "tied", "masked", "negative"])
@pytest.mark.parametrize("size", [1, 13, 20011])
def test_draw_gives_the_tokens_of_the_reference(kind, size):
    settings = itertools.product([0, 1e-6, 0.3, 1, 50], [0, 0.02], range(8))
    temperature, min_p, _ = torch.tensor(list(settings)).T.contiguous()
    logits = make_logits(kind, len(temperature), size)
    arguments = (
        logits,
        temperature,
        cpu.cutoffs(logits, temperature, min_p, None, None),
        make_keys(len(logits)),
    )
    tokens = cpu.draw(*arguments)
    assert tokens.dtype == torch.int32
    assert torch.equal(tokens, reference.draw(*arguments))


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_rows_that_cannot_be_sampled_give_minus_one(temperature):
    logits, ones = torch.randn(5, 37), torch.ones(5)
    logits[0, 3], logits[1, 36], logits[2, 9], logits[3] = torch.nan, torch.nan, torch.inf, -torch.inf
    cutoffs = cpu.cutoffs(logits, temperature * ones, 0.1 * ones, 5 * ones.int(), 0.5 * ones)
    tokens = cpu.draw(logits, temperature * ones, cutoffs, make_keys(5))
    assert tokens[:4].tolist() == [-1] * 4 and tokens[4] >= 0
