"""What only a card can show: graph replay, overlapping launches, and offsets beyond 32 bits."""

from dataclasses import replace

import pytest
import torch

from engine.kernels import Rotation, Routing, load_kernels, reference
from tests.kernels.batches import Heads, copy_to, make_cache, make_layout, randn, split_heads, tf32_allowed
from tests.kernels.test_triton_layers import assert_close

pytestmark = pytest.mark.gpu

HEADS, HIDDEN = Heads(32, 8, 128), 4096
QKV = (HEADS.queries + 2 * HEADS.kv) * HEADS.size


@pytest.fixture
def kernels():
    return load_kernels("triton")


def on_card(*shape, seed=0, dtype=torch.bfloat16):
    generator = torch.Generator("cuda").manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=dtype, device="cuda")


def attend(kernels, qkv, frequencies, cache, layout):
    q = kernels.rope_and_cache(*split_heads(qkv, cache), None, Rotation(frequencies), cache, layout)
    return kernels.attention(q, cache, layout, 0.1, None, None)


def require_memory(gibibytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gibibytes << 30:
        pytest.skip(f"needs {gibibytes} GiB of device memory")


def route_at_random(kernels, tokens, experts, top_k):
    return kernels.route(on_card(tokens, experts), top_k, True, copy_to("cuda", make_layout([(0, tokens)])))


class Synchronized:
    """A kernel set whose operations cannot overlap."""

    def __init__(self, kernels):
        self._kernels = kernels

    def __getattr__(self, name):
        torch.cuda.synchronize()
        return getattr(self._kernels, name)


@pytest.mark.parametrize("runs", [[(900, 1)], [(5, 1), (2000, 3), (70, 1)], [(40, 90), (600, 1)]], ids=str)
def test_a_replayed_graph_equals_separate_launches(kernels, runs):
    cache = copy_to("cuda", make_cache(runs, HEADS, 16, torch.bfloat16)[0])
    layout = copy_to("cuda", make_layout(runs, padding_tiles=1))
    x, gain = on_card(len(layout.positions), HIDDEN), torch.ones(HIDDEN, device="cuda")
    shapes = (QKV, HIDDEN), (HIDDEN, HIDDEN), (2 * HIDDEN, HIDDEN), (HIDDEN, HIDDEN)
    qkv, o, gate_up, down = (on_card(*shape, seed=seed) / 64 for seed, shape in enumerate(shapes))
    frequencies = torch.rand(64, generator=torch.Generator().manual_seed(0)).cuda()

    def forward(ops):
        hidden, residual = x, x
        for _ in range(4):
            hidden, residual = ops.add_rms_norm(hidden, residual, gain, 1e-5)
            hidden = attend(ops, ops.linear(hidden, qkv, False), frequencies, cache, layout)
            # A torch kernel writes this weight just before it is used, as dequantizing does.
            hidden, residual = ops.add_rms_norm(ops.linear(hidden, -o, False), residual, gain, 1e-5)
            hidden = ops.linear(ops.gated_activation(ops.linear(hidden, gate_up, False), "silu"), down, False)
        return hidden

    forward(kernels)
    graph, tiles = torch.cuda.CUDAGraph(), layout.short_tiles.clone()
    layout.short_tiles.zero_()
    with torch.cuda.graph(graph):
        replayed = forward(kernels)
    layout.short_tiles.copy_(tiles)
    for seed in range(20):
        x.copy_(on_card(*x.shape, seed=seed))
        graph.replay()
        assert torch.equal(replayed, forward(Synchronized(kernels)))


@pytest.mark.parametrize("tokens", [1, 3, 24, 700])
def test_a_replayed_graph_follows_new_routing(kernels, tokens):
    x, layout = on_card(tokens, 512), copy_to("cuda", make_layout([(0, tokens)]))
    shapes = (60, 512), (60, 768, 512), (60, 512, 384)
    router, gate_up, down = (on_card(*shape, seed=seed) / 16 for seed, shape in enumerate(shapes))

    def forward(ops):
        hidden = x
        for _ in range(3):
            routing = ops.route(ops.linear(hidden, router, False), 3, True, layout)
            hidden = ops.gated_activation(ops.grouped_linear(hidden, gate_up, None, routing, False), "silu")
            hidden = ops.mix_experts(ops.grouped_linear(hidden, down, None, routing, False), routing)
        return hidden

    forward(kernels)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = forward(kernels)
    for seed in range(20):
        x.copy_(on_card(*x.shape, seed=seed))
        layout.sequences.zero_()[tokens - seed * tokens // 20 :] = -1
        graph.replay()
        assert torch.equal(replayed, forward(Synchronized(kernels)))


def test_an_overlapping_launch_waits_for_a_copy_on_another_stream(kernels):
    x, weight, copies = on_card(1, HIDDEN), on_card(HIDDEN, HIDDEN), torch.cuda.Stream()
    host_weight, gain = weight.cpu().pin_memory(), torch.ones(HIDDEN, device="cuda")

    def forward():
        weight.zero_()
        copies.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(copies):
            weight.copy_(host_weight, non_blocking=True)
        normed = kernels.rms_norm(x, gain, 1e-5)
        torch.cuda.current_stream().wait_stream(copies)
        return kernels.linear(normed, weight, False)

    expected = kernels.linear(kernels.rms_norm(x, gain, 1e-5), weight, False)
    assert torch.equal(forward(), expected)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = forward()
    graph.replay()
    assert torch.equal(replayed, expected)


def test_a_sequence_far_into_the_pool_equals_one_at_its_start(kernels):
    runs = [(30, 70), (500, 1)]
    near = copy_to("cuda", make_cache(runs, HEADS, 16, torch.bfloat16)[0])
    skipped = 2**31 // near.keys[0].numel() + 1
    require_memory(9)
    keys, values = (near.keys.new_empty(skipped + len(near.keys), *near.keys.shape[1:]) for _ in range(2))
    keys[skipped:], values[skipped:] = near.keys, near.values
    far = replace(near, keys=keys, values=values, blocks=near.blocks + skipped)
    qkv, frequencies, layout = on_card(71, QKV), randn(64).cuda(), copy_to("cuda", make_layout(runs))
    assert torch.equal(*(attend(kernels, qkv, frequencies, cache, layout) for cache in (near, far)))


@pytest.mark.parametrize("tokens", [1, 300])
def test_experts_far_into_a_stack_equal_those_at_its_start(kernels, tokens):
    require_memory(5)
    x, near, routing = on_card(tokens, 1024), on_card(4, 512, 1024), route_at_random(kernels, tokens, 4, 2)
    skipped = 2**31 // near[0].numel() + 1
    far = near.new_empty(skipped + 4, 512, 1024)
    far[skipped:] = near
    slots = torch.arange(skipped, skipped + 4, dtype=torch.int32, device="cuda")
    expected = kernels.grouped_linear(x, near, None, routing, False)
    assert torch.equal(kernels.grouped_linear(x, far, slots, routing, False), expected)


def test_pairs_beyond_32_bit_offsets(kernels):
    require_memory(7)
    tokens, width, last = 16_400, 1 << 14, 64
    routing, x = route_at_random(kernels, tokens, 16, 8), on_card(tokens, 64)
    up, down = on_card(16, width, 64, seed=1) / 8, on_card(16, 64, width, seed=2) / 128
    wide = kernels.grouped_linear(x, up, None, routing, False)
    tail = Routing(routing.experts[-last:], routing.shares[-last:], 16)
    wide_tail = wide[-8 * last :].double()
    assert_close(
        wide_tail.bfloat16(), reference.grouped_linear(x[-last:].double(), up, None, tail, True), x.dtype
    )
    narrow = kernels.grouped_linear(wide, down, None, routing, False)
    assert_close(narrow[-8 * last :], reference.grouped_linear(wide_tail, down, None, tail, True), x.dtype)
    assert_close(kernels.mix_experts(wide, routing)[-last:], reference.mix_experts(wide_tail, tail), x.dtype)


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k"), [(4, 128, 8), (65, 512, 10), (700, 128, 8), (9000, 60, 6)], ids=str
)
def test_grouped_linear_that_fills_the_card(kernels, tokens, experts, top_k):
    x, weights = on_card(tokens, 1096), on_card(experts, 520, 1096, seed=1) / 33
    routing = route_at_random(kernels, tokens, experts, top_k)
    expected = reference.grouped_linear(x.double(), weights, None, routing, True)
    assert_close(kernels.grouped_linear(x, weights, None, routing, False), expected, x.dtype)


@pytest.mark.parametrize("rows", [1, 2, 16, 17, 32, 33])
def test_linear_with_a_weight_that_fills_the_card(kernels, rows):
    x, weight = on_card(rows, 2120), on_card(4099, 2120, seed=1) / 46
    actual = kernels.linear(x, weight, False)
    torch.testing.assert_close(actual.double(), x.double() @ weight.double().T, rtol=2**-7, atol=2**-7)


def test_cutoffs_repeat_whatever_the_batch(kernels):
    logits, ones = on_card(300, 128_256, dtype=torch.float32), torch.ones(300, device="cuda")
    together = kernels.cutoffs(logits, ones, 0 * ones, None, 0.9 * ones)
    alone = kernels.cutoffs(logits[-1:], ones[-1:], 0 * ones[-1:], None, 0.9 * ones[-1:])
    assert torch.equal(together[-1:], alone)
    kept_mass = (logits.double().softmax(1) * (logits >= together[:, None])).sum(1)
    torch.testing.assert_close(kept_mass, torch.full_like(kept_mass, 0.9), rtol=0, atol=2e-5)


def test_float32_stays_exact_when_torch_allows_tf32(kernels):
    x, weight = on_card(70, 1000, dtype=torch.float32), on_card(130, 1000, seed=1, dtype=torch.float32) / 32
    with tf32_allowed():
        actual = kernels.linear(x, weight, True)
    torch.testing.assert_close(actual.double(), x.double() @ weight.double().T, rtol=1e-5, atol=1e-5)
