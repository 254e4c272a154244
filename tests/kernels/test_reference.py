"""The reference kernels against torch and transformers."""

import pytest
import torch
from torch.nn import functional
from transformers import LlamaConfig, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper
from transformers.activations import ACT2FN
from transformers.models.llama import modeling_llama as llama

from engine.kernels import reference
from tests.kernels.batches import Heads, make_cache, make_layout, randn

RUNS = [(0, 1), (0, 21), (50, 1), (13, 6)]
HEADS = Heads(6, 2, 16)


def test_norms():
    norm = llama.LlamaRMSNorm(37, eps=0.1).requires_grad_(False)
    norm.weight.copy_(randn(37))
    x, residual = randn(2, 5, 37, seed=1)
    torch.testing.assert_close(reference.rms_norm(x, norm.weight, 0.1), norm(x))
    actual = reference.add_rms_norm(x, residual, norm.weight, 0.1)
    torch.testing.assert_close(actual, (norm(x + residual), x + residual))


@pytest.mark.parametrize(("ours", "theirs"), [("silu", "silu"), ("gelu_tanh", "gelu_new")])
def test_gated_activation(ours, theirs):
    x = 3 * randn(4, 22)
    torch.testing.assert_close(reference.gated_activation(x, ours), ACT2FN[theirs](x[:, :11]) * x[:, 11:])


@pytest.mark.parametrize("turned", [16, 8])
def test_rope_and_cache(turned):
    parameters = {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 4.0,
        "original_max_position_embeddings": 512,
    }
    rotary = llama.LlamaRotaryEmbedding(LlamaConfig(head_dim=turned, rope_parameters=parameters))
    layout, (cache, _) = make_layout(RUNS, padding_rows=2), make_cache(RUNS, HEADS, 5)
    qkv = randn(len(layout.positions), 10, HEADS.size, seed=9)
    q, k, v = qkv.clone().split([6, 2, 2], dim=1)
    cos, sin = (part[0] for part in rotary(qkv, layout.positions[None]))
    q[..., :turned], k[..., :turned] = llama.apply_rotary_pos_emb(q[..., :turned], k[..., :turned], cos, sin)

    expected = torch.stack([cache.keys, cache.values])
    for row, (sequence, position) in enumerate(
        zip(layout.sequences[:-2], layout.positions[:-2], strict=True)
    ):
        block = cache.blocks[cache.table_starts[sequence] + position // 5]
        expected[:, block, :, position % 5] = torch.stack([k[row], v[row]])
    actual = reference.rope_and_cache(
        qkv.flatten(1), rotary.inv_freq, rotary.attention_scaling, cache, layout
    )
    torch.testing.assert_close(actual, q)
    torch.testing.assert_close(torch.stack([cache.keys, cache.values]), expected, equal_nan=True)


def dense_attention(q, k, v, window, soft_cap):
    """Of a whole sequence, as `[heads, tokens, head size]`."""
    if window is None and soft_cap is None:
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3, enable_gqa=True)
    k, v = (part.repeat_interleave(len(q) // len(k), 0) for part in (k, v))
    scores = 0.3 * q @ k.mT
    if soft_cap:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    visible = torch.ones_like(scores[0], dtype=torch.bool).tril().triu(1 - (window or q.shape[1]))
    return scores.masked_fill(~visible, -torch.inf).softmax(-1) @ v


@pytest.mark.parametrize("max_scores", [300, 1 << 25])
@pytest.mark.parametrize(("window", "soft_cap"), [(None, None), (1, None), (7, None), (None, 2.0), (9, 2.0)])
def test_attention(monkeypatch, window, soft_cap, max_scores):
    monkeypatch.setattr(reference, "_MAX_SCORES", max_scores)
    cache, contexts = make_cache(RUNS, HEADS, 5, window=window)
    queries, expected = [], []
    for (first, n), (k, v) in zip(RUNS, contexts, strict=True):
        q = randn(first + n, HEADS.queries, HEADS.size, seed=99)
        whole = dense_attention(*(part.transpose(0, 1) for part in (q, k, v)), window, soft_cap)
        queries.append(q[first:])
        expected.append(whole.transpose(0, 1)[first:])
    padding = torch.ones(2, HEADS.queries, HEADS.size)
    actual = reference.attention(
        torch.cat([*queries, padding]), cache, make_layout(RUNS, 2), 0.3, window, soft_cap
    )
    torch.testing.assert_close(actual, torch.cat([*expected, 0 * padding]).flatten(1))


@pytest.mark.parametrize("temperature", [0.5, 2.0])
@pytest.mark.parametrize("min_p", [0.0, 0.02])
@pytest.mark.parametrize("top_k", [0, 1, 20, 9999])
@pytest.mark.parametrize("top_p", [1.0, 0.8, 1e-6])
def test_cutoffs_keep_what_transformers_keeps(temperature, min_p, top_k, top_p):
    logits = 2 * randn(8, 501)
    scores = logits / temperature
    for warper in MinPLogitsWarper(min_p), TopKLogitsWarper(top_k or 501), TopPLogitsWarper(top_p):
        scores = warper(None, scores)
    cutoffs = reference.cutoffs(logits, *(torch.full((8,), x) for x in (temperature, min_p, top_k, top_p)))
    assert torch.equal(logits >= cutoffs[:, None], scores.isfinite())


def test_cutoffs_keep_ties_and_leave_greedy_rows_alone():
    logits = torch.tensor([3.0, 2, 2, 2, 0]).repeat(3, 1)
    columns = [1.0, 1.0, 0.0], [0.0, 0.0, 0.9], [2, 0, 1], [1.0, 0.5, 0.1]
    assert reference.cutoffs(logits, *map(torch.tensor, columns)).tolist() == [2, 2, -torch.inf]


@pytest.mark.parametrize("counted_word", [0, 1])
def test_draws_follow_the_softmax_even_with_consecutive_keys(counted_word):
    rows, logits = 100_000, torch.linspace(-2, 2, 21)
    keys = torch.zeros(rows, 2, dtype=torch.int32)
    keys[:, counted_word] = torch.arange(rows) - rows // 2
    tokens = reference.draw(logits.expand(rows, -1), torch.full((rows,), 0.8), logits[4].expand(rows), keys)
    counts, expected = tokens.bincount(), rows * (logits[4:] / 0.8).softmax(0)
    assert counts[:4].sum() == 0
    # The 99.9th percentile of chi-squared with 16 degrees of freedom.
    assert ((counts[4:] - expected) ** 2 / expected).sum() < 39.25


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_draw_refuses_broken_rows(temperature):
    inf = torch.inf
    logits = torch.tensor([[0, torch.nan], [inf, 0], [-inf, -inf], [-inf, 0]])
    keys = torch.zeros(4, 2, dtype=torch.int32)
    tokens = reference.draw(logits, torch.full((4,), temperature), torch.full((4,), -inf), keys)
    assert tokens.tolist() == [-1, -1, -1, 1]
