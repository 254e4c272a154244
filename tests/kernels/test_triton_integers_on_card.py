"""Grouped integers where only a card can show it: large matrices, graph replay and far offsets."""

import pytest
import torch

from engine.kernels import load_kernels, reference
from engine.kernels.packing import pack_codes
from tests.kernels.batches import copy_to, make_layout
from tests.kernels.packed import random_integers, stack_of
from tests.kernels.test_triton_layers import assert_close
from tests.kernels.test_triton_on_card import Synchronized, on_card, require_memory, route_at_random

pytestmark = pytest.mark.gpu


@pytest.fixture
def kernels():
    return load_kernels("triton")


def to_card(layout, tensors, matrix):
    return layout, {name: tensor.cuda() for name, tensor in tensors.items()}, matrix.cuda().double()


@pytest.fixture
def small_card(monkeypatch):
    """Launches as on a card with 99 KB of shared memory."""
    from engine.kernels.gpu import launch, ring_matmul

    card = launch.Card(multiprocessors=46, is_large=False, overlaps_launches=False)
    monkeypatch.setattr(ring_matmul, "card_of", lambda device: card)


def check_linear(kernels, shape, dtype, batches):
    layout, tensors, matrix = to_card(*random_integers(*shape, dtype=dtype))
    for tokens in batches:
        x = on_card(tokens, layout.columns, dtype=dtype)
        actual = kernels.int_linear(x, layout, tensors, False)
        assert_close(actual, x.double() @ matrix.T, dtype)
        assert all(torch.equal(kernels.int_linear(x, layout, tensors, False), actual) for _ in range(5))


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((4100, 5280, 4, 128), torch.float16),
        ((28_700, 1152, 4, 128), torch.bfloat16),
        ((36_004, 640, 8, 32), torch.bfloat16),
        ((10_004, 2176, 3, 64), torch.float16),
    ],
    ids=str,
)
def test_a_matrix_that_fills_the_card(kernels, shape, dtype):
    check_linear(kernels, shape, dtype, (1, 7, 16, 30, 64, 128, 250, 600))


def test_the_blocks_of_a_small_card(kernels, small_card):
    check_linear(kernels, (1004, 4256, 4, 128), torch.float16, (1, 7, 16))
    check_linear(kernels, (11_004, 640, 8, 32), torch.bfloat16, (16,))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("tokens", [1, 8, 64, 512])
def test_weights_of_zero_give_zero_however_large_the_activations(kernels, tokens, dtype):
    layout, tensors, _ = random_integers(64, 512, dtype=dtype)
    tensors["codes"] = pack_codes(tensors["zeros"].repeat_interleave(128, 1), 4)
    x = 30_000 + 1000 * on_card(tokens, 512, dtype=dtype)
    assert not kernels.int_linear(x, layout, to_card(layout, tensors, x)[1], False).any()


@pytest.mark.parametrize("tokens", [1, 12, 20, 64, 600])
def test_experts_that_fill_the_card(kernels, tokens):
    layout, tensors, matrices = to_card(*stack_of(random_integers, 16, 1004, 2176))
    x, logits = on_card(tokens, 2176, dtype=torch.float16), on_card(tokens, 16)
    # This expert gets several times the pairs that the others do.
    logits[:, 5] += 10
    routing = kernels.route(logits, 3, True, copy_to("cuda", make_layout([(0, tokens)])))
    expected = reference.grouped_linear(x.double(), matrices, None, routing, True)
    assert_close(kernels.int_grouped_linear(x, layout, tensors, None, routing, False), expected, x.dtype)


@pytest.mark.parametrize("tokens", [1, 24, 64, 600])
def test_a_replayed_graph_reads_weights_that_were_just_written(kernels, tokens):
    (layout, first, _), (_, second, _) = (
        to_card(*random_integers(1024, 1024, reordered=True, seed=seed)) for seed in (0, 1)
    )
    x, slot = on_card(tokens, 1024), {name: tensor.clone() for name, tensor in first.items()}

    def forward(ops):
        hidden = x
        for tensors in 2 * (first, second):
            for name, tensor in tensors.items():
                torch.mul(tensor, 1, out=slot[name])
            hidden = ops.int_linear(ops.int_linear(hidden, layout, slot, False), layout, first, False)
        return hidden

    forward(kernels)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = forward(kernels)
    for seed in range(10):
        x.copy_(on_card(*x.shape, seed=seed))
        graph.replay()
        assert torch.equal(replayed, forward(Synchronized(kernels)))


@pytest.mark.parametrize("tokens", [1, 8, 300])
def test_experts_far_into_a_stack_equal_those_at_its_start(kernels, tokens):
    require_memory(6)
    layout, near, _ = to_card(*stack_of(random_integers, 4, 512, 1024, reordered=True))
    skipped = 2**31 // near["codes"][0].numel() + 1
    far = {name: tensor.new_empty(skipped + 4, *tensor.shape[1:]) for name, tensor in near.items()}
    for name, tensor in near.items():
        far[name][skipped:] = tensor
    x, routing = on_card(tokens, 1024), route_at_random(kernels, tokens, 4, 2)
    slots = torch.arange(skipped, skipped + 4, dtype=torch.int32, device="cuda")
    expected = kernels.int_grouped_linear(x, layout, near, None, routing, False)
    assert torch.equal(kernels.int_grouped_linear(x, layout, far, slots, routing, False), expected)
