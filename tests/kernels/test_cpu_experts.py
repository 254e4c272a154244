import pytest
import torch
from torch.testing import assert_close

from engine.kernels import cpu, reference
from engine.kernels.cpu.recording import Recording
from tests.kernels.batches import make_layout, randn

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def route_in_both(logits, top_k, renormalize=True, padding=0):
    layout = make_layout([(0, len(logits) - padding)], padding)
    return [kernels.route(logits, top_k, renormalize, layout) for kernels in (cpu, reference)]


def make_weights(slots, columns, depth, dtype=torch.float32):
    return (randn(slots, columns, depth, seed=1) / depth**0.5).to(dtype)


def make_logits(tokens, experts, skew):
    """The greater the skew, the more the tokens agree on their experts."""
    return randn(tokens, experts, seed=2) + skew * randn(experts, seed=3)


def check_grouped_linear(x, weights, slots, routings):
    expected = reference.grouped_linear(x.double(), weights, slots, routings[1], True).float()
    assert_close(cpu.grouped_linear(x, weights, slots, routings[0], True), expected, atol=3e-6, rtol=1e-6)


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize(("tokens", "padding"), [(0, 0), (1, 0), (3, 3), (131, 4)])
@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (8, 2), (5, 5), (128, 8), (301, 19)])
@pytest.mark.parametrize("tied", [False, True])
def test_route(renormalize, tokens, padding, experts, top_k, tied):
    logits = 3 * randn(tokens, experts) + 200
    ours, expected = route_in_both(logits.round() if tied else logits, top_k, renormalize, padding)
    assert_close(ours.experts, expected.experts)
    assert_close(ours.shares, expected.shares, atol=0, rtol=1e-6)
    assert ours.num_experts == experts


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_finite_give_the_experts_of_the_reference(renormalize, value):
    logits = randn(12, 11).masked_fill(torch.ones(12, 11).tril(-1).bool(), value)
    ours, expected = route_in_both(torch.cat([logits, logits.flip(1)]), 3, renormalize)
    assert_close(ours.experts, expected.experts)
    assert_close(ours.shares, expected.shares, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("tokens", "padding", "skew"), [(0, 0, 0), (1, 0, 0), (23, 2, 1), (203, 0, 99)])
@pytest.mark.parametrize(("columns", "depth"), [(3, 0), (1, 1), (7, 5), (4203, 67), (30, 2603)])
def test_grouped_linear_matches_float64(dtype, tokens, padding, skew, columns, depth):
    routings = route_in_both(make_logits(tokens, 7, skew), 2, padding=padding)
    for rows in tokens, 2 * tokens:
        check_grouped_linear(randn(rows, depth), make_weights(7, columns, depth, dtype), None, routings)


@pytest.mark.parametrize("slots", [[2, -1, 0, 1, -1], [1] * 5, [-1] * 5])
def test_slots_say_where_the_experts_are(slots):
    routings = route_in_both(make_logits(30, 5, 0), 3, padding=2)
    check_grouped_linear(randn(30, 19), make_weights(3, 41, 19), torch.tensor(slots).int(), routings)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("columns", "depth"), [(131, 576), (50, 2603)])
def test_a_pair_gives_the_bits_of_linear_in_any_batch(dtype, columns, depth):
    x, weights, logits = randn(150, depth), make_weights(6, columns, depth, dtype), make_logits(150, 6, 1)
    of_all_experts = torch.stack([cpu.linear(x, weight, True) for weight in weights], 1)
    for rows in slice(0, 150), slice(149, 150), slice(7, 9), slice(100, 131):
        routing, _ = route_in_both(logits[rows], 2)
        expected = of_all_experts[rows].take_along_dim(routing.experts[:, :, None].long(), 1)
        assert torch.equal(cpu.grouped_linear(x[rows], weights, None, routing, True), expected.flatten(0, 1))


@pytest.mark.parametrize("slots", [None, [0, 1, 2], [0, 1, -2]])
def test_a_slot_outside_the_weights_raises(slots):
    routing, _ = route_in_both(torch.tensor([[1.0, 0.0, 2.0]]), 2)
    with pytest.raises(IndexError, match="slot"):
        cpu.grouped_linear(randn(1, 8), randn(2, 4, 8), slots and torch.tensor(slots).int(), routing, True)


def test_offsets_have_64_bits():
    try:
        huge = torch.empty((1 << 20) + 2, 32, 64, dtype=torch.bfloat16)  # only two slots are touched
    except RuntimeError:
        pytest.skip("needs 4 GiB of address space")
    huge[-2:] = make_weights(2, 32, 64)
    slots = torch.tensor([len(huge) - 1, len(huge) - 2], dtype=torch.int32)
    check_grouped_linear(randn(5, 64), huge, slots, route_in_both(randn(5, 2), 2))


@pytest.mark.parametrize(("tokens", "padding"), [(1, 0), (70, 3)])
@pytest.mark.parametrize(("top_k", "size"), [(1, 1), (3, 37), (8, 2048)])
def test_mix_experts(tokens, padding, top_k, size):
    routing, _ = route_in_both(randn(tokens, 9), top_k, padding=padding)
    outputs = randn(tokens * top_k, size)
    expected = reference.mix_experts(outputs.double(), routing).float()
    assert_close(cpu.mix_experts(outputs, routing), expected, atol=5e-7, rtol=1e-6)


@pytest.mark.parametrize("tokens", [1, 40])
def test_a_replay_follows_new_logits_slots_and_padding(tokens):
    x, gate_up, down = randn(tokens, 24), make_weights(9, 2 * 13, 24), make_weights(9, 24, 13)
    logits, slots, layout = torch.zeros(tokens, 9), torch.arange(9).int(), make_layout([(0, tokens)])

    def run(kernels):
        routing = kernels.route(logits, 2, True, layout)
        hidden = kernels.gated_activation(kernels.grouped_linear(x, gate_up, slots, routing, True), "silu")
        return kernels.mix_experts(kernels.grouped_linear(hidden, down, slots, routing, True), routing)

    # As in a warm-up, the recorded step is all padding.
    layout.sequences.fill_(-1)
    recording = Recording(lambda: run(cpu))
    for skew, real_rows in (0, tokens), (99, tokens), (1, tokens // 2):
        logits.copy_(make_logits(tokens, 9, skew))
        slots.copy_(slots.roll(1))
        layout.sequences.fill_(-1)[:real_rows] = 0
        recording.replay()
        assert_close(recording.output, run(reference))
