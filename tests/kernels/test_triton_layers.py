"""The Triton kernels of a layer against the reference, which computes in float32."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn import functional

from engine.kernels import Rotation, load_kernels, reference
from tests.kernels.batches import (
    ARRANGEMENTS,
    Heads,
    apply_gates,
    copy_to,
    make_cache,
    make_gating,
    make_layout,
    make_norms,
    randn,
    split_heads,
)

# Two roundings of a 16-bit result; for float32, sums in another order.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2**-10, torch.bfloat16: 2**-7}
MIXED_RUNS = [(0, 1), (0, 66), (150, 1), (61, 3), (30, 6), (57, 17), (64, 1)]


def assert_close(actual, expected, dtype):
    assert actual.dtype == dtype
    tolerance = TOLERANCE[dtype]
    torch.testing.assert_close(
        actual.float(), expected.float(), rtol=tolerance, atol=tolerance, equal_nan=True
    )


@pytest.mark.parametrize("shape", [(1, 4096), (5, 577), (3, 6, 80)], ids=str)
def test_norms(triton_kernels, shape):
    dtype = triton_kernels.dtype
    # Squares of these overflow float16.
    x, residual = (300 * randn(*shape, seed=seed, dtype=dtype) for seed in (0, 1))
    weight = randn(shape[-1], seed=2)
    assert_close(triton_kernels.rms_norm(x, weight, 1e-5), reference.rms_norm(x, weight, 1e-5), dtype)
    normed, total = triton_kernels.add_rms_norm(x, residual, weight, 1e4)
    assert torch.equal(total, x + residual)
    assert_close(normed, reference.rms_norm(total, weight, 1e4), dtype)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize("width", [37, 2064])
def test_gated_activation(triton_kernels, activation, width):
    gate_up = 2 * randn(3, 2 * width, dtype=triton_kernels.dtype)
    gate_up[0, :2] = torch.tensor([-1000, 1000])
    expected = reference.gated_activation(gate_up, activation)
    assert_close(triton_kernels.gated_activation(gate_up, activation), expected, gate_up.dtype)


@pytest.mark.parametrize("by_head", [False, True])
def test_sigmoid_gate(triton_kernels, by_head):
    arguments = make_gating(triton_kernels.dtype), by_head
    actual = triton_kernels.call(apply_gates, "triton", *arguments)
    assert_close(actual, apply_gates("torch", *arguments), triton_kernels.dtype)


@pytest.mark.parametrize("rows", [1, 2, 16, 17, 70])
@pytest.mark.parametrize(("outputs", "inputs"), [(75, 1096), (131, 2120), (33, 7)])
def test_linear(triton_kernels, rows, outputs, inputs):
    dtype = triton_kernels.dtype
    x, weight = randn(rows, inputs, dtype=dtype), randn(outputs, inputs, seed=1, dtype=dtype) / inputs**0.5
    actual = triton_kernels.linear(x, triton_kernels.store_weight(weight), True)
    assert_close(actual, x.double() @ weight.double().T, dtype)


@pytest.mark.parametrize(
    ("heads", "pairs", "block_size"),
    [
        (Heads(32, 8, 128), 64, 16),
        (Heads(9, 3, 80), 10, 5),
        (Heads(2, 1, 96), 48, 8),
        (Heads(2, 2, 16), 0, 8),
    ],
    ids=str,
)
@pytest.mark.parametrize(("arrangement", "num_norms"), ARRANGEMENTS)
def test_rope_and_cache(triton_kernels, heads, pairs, block_size, arrangement, num_norms):
    dtype, runs = triton_kernels.dtype, [(0, 3), (14, 5), (40, 1)]
    layout = make_layout(runs, padding_rows=2)
    cache, _ = make_cache(runs, heads, block_size, dtype)
    qkv = randn(11, (heads.queries + 2 * heads.kv) * heads.size, seed=9, dtype=dtype)
    norms, rotation = make_norms(heads.size, num_norms), Rotation(1e4 ** -torch.linspace(0, 1, pairs), 1.25)
    check_rope(triton_kernels, qkv, norms, rotation, cache, layout, arrangement)


def test_long_sequences_turn_by_the_long_frequencies(triton_kernels):
    dtype, runs = triton_kernels.dtype, [(5, 3), (14, 6), (20, 1), (3, 2)]
    # The last sequence is a long prompt's early chunk.
    lengths = torch.tensor([8, 20, 21, 50], dtype=torch.int32)
    layout = replace(make_layout(runs, padding_rows=2), sequence_lengths=lengths)
    cache, _ = make_cache(runs, Heads(2, 1, 96), 8, dtype)
    short, long = (base ** -torch.linspace(0, 1, 36) for base in (1e2, 1e6))
    qkv = randn(14, 4 * 96, seed=9, dtype=dtype)
    check_rope(triton_kernels, qkv, None, Rotation(short, 1.25, long, long_after=20), cache, layout)


def test_rope_is_accurate_at_late_positions(triton_kernels):
    dtype, runs = triton_kernels.dtype, [(131_071, 1), (1_000_003, 2)]
    cache, _ = make_cache([(0, 16), (0, 16)], Heads(1, 1, 64), 16, dtype)
    tables = torch.arange(2, dtype=torch.int32).repeat_interleave(1 << 16)
    cache = replace(cache, blocks=cache.blocks[tables], table_starts=cache.table_starts << 16)
    qkv = randn(3, 3 * 64, seed=9, dtype=dtype)
    check_rope(
        triton_kernels, qkv, None, Rotation(5e5 ** -torch.linspace(0, 1, 32)), cache, make_layout(runs)
    )


def rotate(kernel_set, qkv, arrangement, norms, rotation, cache, layout):
    """Takes the views where the kernel runs, because a copy of one would be contiguous."""
    heads = split_heads(qkv, cache, arrangement)
    return load_kernels(kernel_set).rope_and_cache(*heads, norms, rotation, cache, layout)


def check_rope(kernels, qkv, norms, rotation, cache, layout, arrangement="plain"):
    arguments, expected_cache = (qkv, arrangement, norms, rotation), copy_to("cpu", cache)
    expected = rotate("torch", *arguments, expected_cache, layout)
    assert_close(kernels.call(rotate, "triton", *arguments, cache, layout), expected, qkv.dtype)
    assert_close(cache.keys, expected_cache.keys, qkv.dtype)
    if norms is None or norms.values is None:
        torch.testing.assert_close(cache.values, expected_cache.values, rtol=0, atol=0, equal_nan=True)
    assert_close(cache.values, expected_cache.values, qkv.dtype)


@pytest.mark.parametrize(
    ("heads", "block_size", "window", "soft_cap"),
    [
        (Heads(8, 2, 128), 16, None, None),
        (Heads(2, 2, 64), 32, 64, None),
        (Heads(3, 1, 96), 8, 1, None),
        (Heads(5, 1, 80), 7, 37, None),
        (Heads(7, 1, 16), 256, None, 3.0),
        (Heads(2, 1, 256), 16, 45, 50.0),
        (Heads(16, 1, 24), 1, None, None),
    ],
    ids=str,
)
def test_attention_on_a_mixed_step(triton_kernels, heads, block_size, window, soft_cap):
    layout = make_layout(MIXED_RUNS, padding_rows=5, padding_tiles=2)
    check_attention(triton_kernels, MIXED_RUNS, layout, heads, block_size, window, soft_cap)


@pytest.mark.parametrize(
    ("runs", "window"),
    [
        ([(0, 1)], None),
        ([(1300, 1)], None),
        ([(1500, 1)], 1000),
        ([(254, 4)], None),
        ([(254, 4)], 2),
        ([(700, 2), (3, 1)], 129),
        ([(200, 65)], 129),
        ([(2040, 20)], None),
        ([(2100, 17)], 2040),
    ],
    ids=str,
)
def test_attention_split_over_the_context(triton_kernels, runs, window):
    check_attention(triton_kernels, runs, make_layout(runs), Heads(3, 1, 128), 16, window, None)


@pytest.mark.parametrize("heads", [Heads(12, 2, 256), Heads(8, 1, 512), Heads(16, 1, 512)], ids=str)
def test_attention_with_large_heads(triton_on_card, heads):
    for runs in MIXED_RUNS, [(3000, 1)], [(2040, 20)]:
        check_attention(triton_on_card, runs, make_layout(runs), heads, 16, None, None)


def attend_in_shared_pages(kernel_set, qkv, frequencies, cache, layout):
    """The output and pages of a layer that has the middle of each page, then of one that has all of it."""
    kernels, results, shape = load_kernels(kernel_set), [], cache.keys.shape[1:]
    own_pages = torch.stack([cache.keys, cache.values])
    shared = functional.pad(own_pages.flatten(2), (16, 32), value=torch.nan)
    for keys, values in shared[:, :, 16:-32].unflatten(2, shape), own_pages:
        own = replace(cache, keys=keys, values=values)
        q = kernels.rope_and_cache(*split_heads(qkv, own), None, Rotation(frequencies), own, layout)
        results.append(kernels.attention(q, own, layout, 0.2, None, None))
    return results[0], shared, results[1], functional.pad(own_pages.flatten(2), (16, 32), value=torch.nan)


def check_shared_pages(run, dtype):
    runs = [(30, 18), (21, 1)]
    cache, _ = make_cache(runs, Heads(4, 2, 32), 8, dtype)
    results = run(randn(19, 8 * 32, dtype=dtype), randn(16), cache, make_layout(runs))
    assert results[0].isfinite().all()
    torch.testing.assert_close(results[:2], results[2:], rtol=0, atol=0, equal_nan=True)


def test_blocks_may_lie_apart(triton_16_bit):
    check_shared_pages(partial(triton_16_bit.call, attend_in_shared_pages, "triton"), triton_16_bit.dtype)


def check_attention(kernels, runs, layout, heads, block_size, window, soft_cap):
    cache, _ = make_cache(runs, heads, block_size, kernels.dtype, window)
    q = 2 * randn(len(layout.positions), heads.queries, heads.size, dtype=kernels.dtype)
    arguments = cache, layout, heads.size**-0.5, window, soft_cap
    assert_close(kernels.attention(q, *arguments), reference.attention(q.float(), *arguments), q.dtype)
