"""The reference kernels against torch and transformers."""

from functools import partial

import pytest
import torch
from torch.nn import functional
from transformers import (
    LlamaConfig,
    MinPLogitsWarper,
    MixtralConfig,
    Phi3Config,
    Qwen3Config,
    Qwen3MoeConfig,
    TopKLogitsWarper,
    TopPLogitsWarper,
)
from transformers.activations import ACT2FN
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.models.llama import modeling_llama as llama
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock
from transformers.models.phi3 import modeling_phi3 as phi3
from transformers.models.qwen3 import modeling_qwen3 as qwen3
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from engine.kernels import HeadNorms, Rotation, reference
from tests.kernels.batches import Heads, apply_gates, make_cache, make_gating, make_layout, randn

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


@pytest.mark.parametrize("kernel_set", ["torch", "numba"])
def test_sigmoid_gate(kernel_set):
    operands = make_gating()
    x, gates, base = (part.flatten(1) for part in operands.unbind(2))
    torch.testing.assert_close(apply_gates(kernel_set, operands, True), x * gates.sigmoid())
    torch.testing.assert_close(apply_gates(kernel_set, operands, False), base + x * gates[:, :1].sigmoid())


def randomized(module):
    for seed, parameter in enumerate(module.requires_grad_(False).parameters(), 10):
        parameter.copy_(randn(*parameter.shape, seed=seed) / 4)
    return module.eval()


def with_padding(rows, value):
    return functional.pad(rows, (0, 0, 0, 2), value=value)


def make_experts(family, renormalize):
    shared = {"hidden_size": 24, "num_experts_per_tok": 3, "experts_implementation": "eager"}
    if family == "mixtral":
        return MixtralSparseMoeBlock(MixtralConfig(num_local_experts=7, intermediate_size=13, **shared))
    return Qwen3MoeSparseMoeBlock(
        Qwen3MoeConfig(num_experts=7, moe_intermediate_size=13, norm_topk_prob=renormalize, **shared)
    )


@pytest.mark.parametrize(("family", "renormalize"), [("mixtral", True), ("qwen3", True), ("qwen3", False)])
def test_experts(family, renormalize):
    block, x = randomized(make_experts(family, renormalize)), randn(19, 24)
    logits, shares, experts = block.gate(x)
    routing = reference.route(logits, 3, renormalize, make_layout([(0, 17)], padding_rows=2))
    torch.testing.assert_close(routing.experts, with_padding(experts[:17].int(), -1))
    torch.testing.assert_close(routing.shares, with_padding(shares[:17], 0))

    gate_up = reference.grouped_linear(x, block.experts.gate_up_proj, None, routing, True)
    hidden = reference.gated_activation(gate_up, "silu")
    outputs = reference.grouped_linear(hidden, block.experts.down_proj, None, routing, True)
    torch.testing.assert_close(
        reference.mix_experts(outputs, routing), with_padding(block(x[None])[0, :17], 0)
    )


def test_the_lower_expert_wins_a_tie():
    routing = reference.route(torch.tensor([[1.0, 2, 1, 2, 1]]), 3, True, make_layout([(0, 1)]))
    assert routing.experts.tolist() == [[1, 3, 0]]


def test_slots_lead_to_an_expert_or_to_zeros():
    routing = reference.route(torch.tensor([[3.0, 2, 1]] * 2), 3, True, make_layout([(0, 1)], padding_rows=1))
    x, weights, slots = randn(2, 5), randn(2, 4, 5, seed=1), torch.tensor([1, -1, 0], dtype=torch.int32)
    expected = torch.zeros(6, 4)
    expected[0], expected[2] = weights[1] @ x[0], weights[0] @ x[0]
    torch.testing.assert_close(reference.grouped_linear(x, weights, slots, routing, True), expected)


def check_rope_and_cache(norms, rotation, embed):
    """`embed` gives one sequence's q and k from its positions, q and k."""
    layout, (cache, _) = make_layout(RUNS, padding_rows=2), make_cache(RUNS, HEADS, 5)
    qkv = randn(len(layout.positions), 10, HEADS.size, seed=9)
    expected_q, expected_cache = [], torch.stack([cache.keys, cache.values])
    for sequence, start in enumerate(cache.table_starts):
        rows = layout.sequences == sequence
        positions, (q, k, v) = layout.positions[rows], qkv[rows].split([6, 2, 2], dim=1)
        q, k = embed(positions, q, k)
        expected_q.append(q)
        expected_cache[:, cache.blocks[start + positions // 5], :, positions % 5] = torch.stack([k, v], 1)
    actual = reference.rope_and_cache(*qkv.split([6, 2, 2], dim=1), norms, rotation, cache, layout)
    torch.testing.assert_close(actual[:-2], torch.cat(expected_q))
    torch.testing.assert_close(torch.stack([cache.keys, cache.values]), expected_cache, equal_nan=True)


def rotate(rotary, positions, q, k):
    """Phi-3's function is Llama's, except that it allows for features that do not turn."""
    cos, sin = rotary(q, positions[None])
    return phi3.apply_rotary_pos_emb(q, k, cos[0], sin[0])


@pytest.mark.parametrize("turned", [16, 8])
def test_rope_and_cache(turned):
    parameters = {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 4.0,
        "original_max_position_embeddings": 512,
    }
    rotary = llama.LlamaRotaryEmbedding(LlamaConfig(head_dim=turned, rope_parameters=parameters))
    check_rope_and_cache(None, Rotation(rotary.inv_freq, rotary.attention_scaling), partial(rotate, rotary))


def test_head_norms():
    config = Qwen3Config(hidden_size=8, head_dim=HEADS.size, rms_norm_eps=0.1)
    layer, rotary = randomized(qwen3.Qwen3Attention(config, 0)), qwen3.Qwen3RotaryEmbedding(config)
    check_rope_and_cache(
        HeadNorms(layer.q_norm.weight, layer.k_norm.weight, None, 0.1),
        Rotation(rotary.inv_freq),
        lambda positions, q, k: rotate(rotary, positions, layer.q_norm(q), layer.k_norm(k)),
    )


# One sequence has 21 tokens.
@pytest.mark.parametrize("long_after", [20, 21])
def test_long_frequencies(long_after):
    parameters = {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.75,
        "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
        "long_factor": [2.0, 3.0, 5.0, 8.0, 13.0, 21.0],
    }
    config = Phi3Config(
        hidden_size=2 * HEADS.size,
        num_attention_heads=2,
        original_max_position_embeddings=long_after,
        rope_parameters=parameters,
    )
    rotary = phi3.Phi3RotaryEmbedding(config)
    long_frequencies, _ = ROPE_INIT_FUNCTIONS["longrope"](config, seq_len=long_after + 1)
    rotation = Rotation(rotary.inv_freq, rotary.attention_scaling, long_frequencies, long_after)
    check_rope_and_cache(None, rotation, partial(rotate, rotary))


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
