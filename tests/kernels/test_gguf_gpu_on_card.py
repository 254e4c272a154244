"""GGUF's scaled types where only a card can show it: large matrices, graph replay and far offsets."""

import pytest
import torch

pytest.importorskip("triton")

from engine.kernels import load_kernels, reference
from engine.kernels.gpu import launch, ring_matmul
from engine_gguf.scaled import gpu
from engine_gguf.scaled.layout import Layout
from tests.kernels.batches import copy_to, make_layout
from tests.kernels.packed import random_scaled
from tests.kernels.test_gguf_gpu import assert_close
from tests.kernels.test_triton_on_card import on_card, require_memory, route_at_random

pytestmark = pytest.mark.gpu


def large_weight(type_name, *shape, seed=0):
    """Its rows are drawn from a few, which are quick to make."""
    layout, tensors, matrix = random_scaled(type_name, 251, shape[-1], seed)
    rows = torch.randint(251, shape[:-1], generator=torch.Generator().manual_seed(seed)).cuda()
    tensors = {name: tensor.cuda()[rows] for name, tensor in tensors.items()}
    return Layout(layout.scheme, *shape[-2:]), tensors, matrix.cuda().double()[rows]


def check_linear(case, dtype, batches):
    layout, tensors, matrix = large_weight(*case)
    for tokens in batches:
        x = on_card(tokens, layout.columns, dtype=dtype)
        actual = gpu.linear(x, layout, tensors, False)
        assert_close(actual, x.double() @ matrix.T, dtype)
        assert all(torch.equal(gpu.linear(x, layout, tensors, False), actual) for _ in range(5))


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        (("Q4_K", 4100, 5376), torch.float16),
        (("Q6_K", 28_700, 1792), torch.bfloat16),
        (("Q5_1", 10_001, 2144), torch.bfloat16),
        (("MXFP4", 5760, 2880), torch.bfloat16),
        (("Q8_0", 80_004, 576), torch.float16),
    ],
    ids=str,
)
def test_a_matrix_that_fills_the_card(case, dtype):
    check_linear(case, dtype, (1, 7, 16, 30, 64, 128, 600))


@pytest.mark.parametrize("case", [("Q3_K", 1004, 4352), ("Q8_0", 11_004, 608)], ids=str)
def test_the_blocks_of_a_small_card(monkeypatch, case):
    card = launch.Card(multiprocessors=46, is_large=False, overlaps_launches=False)
    monkeypatch.setattr(ring_matmul, "card_of", lambda device: card)
    check_linear(case, torch.float16, (1, 7, 16, 40))


def test_activations_that_are_not_aligned():
    layout, tensors, matrix = large_weight("Q4_K", 40, 512)
    x = on_card(1 + 3 * 512)[1:].view(3, 512)
    assert_close(gpu.linear(x, layout, tensors, False), x.double() @ matrix.T, x.dtype)


@pytest.mark.parametrize("tokens", [1, 12, 64, 200, 1500])
def test_experts_that_fill_the_card(tokens):
    layout, tensors, matrices = large_weight("Q4_K", 16, 1004, 2304)
    x, logits = on_card(tokens, 2304, dtype=torch.float16), on_card(tokens, 16)
    # This expert gets several times the pairs that the others do.
    logits[:, 5] += 10
    routing = load_kernels("triton").route(logits, 3, True, copy_to("cuda", make_layout([(0, tokens)])))
    expected = reference.grouped_linear(x.double(), matrices, None, routing, True)
    assert_close(gpu.grouped_linear(x, layout, tensors, None, routing, False), expected, x.dtype)


@pytest.mark.parametrize("tokens", [1, 64, 600])
def test_a_replayed_graph_reads_weights_that_were_just_written(tokens):
    (layout, first, _), (_, second, _) = (large_weight("Q6_K", 1024, 1024, seed=seed) for seed in (0, 1))
    x, slot = on_card(tokens, 1024), {name: tensor.clone() for name, tensor in first.items()}

    def forward(wait):
        hidden = x
        for tensors in 2 * (first, second):
            for name, tensor in tensors.items():
                torch.mul(tensor, 1, out=slot[name])
            for weight in slot, first:
                wait()
                hidden = gpu.linear(hidden, layout, weight, False)
        return hidden

    forward(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = forward(lambda: None)
    for seed in range(10):
        x.copy_(on_card(*x.shape, seed=seed))
        graph.replay()
        assert torch.equal(replayed, forward(torch.cuda.synchronize))


@pytest.mark.parametrize(
    ("tokens", "dtype"), [(1, torch.half), (300, torch.half), (8, torch.float32)], ids=str
)
def test_experts_far_into_a_stack_equal_those_at_its_start(tokens, dtype):
    require_memory(8)
    layout, near, _ = large_weight("Q6_K", 4, 511, 768)
    skipped = 2**31 // near["codes"][0].numel() + 1
    far = {name: tensor.new_empty(skipped + 4, *tensor.shape[1:]) for name, tensor in near.items()}
    for name, tensor in near.items():
        far[name][skipped:] = tensor
    x, routing = on_card(tokens, 768, dtype=dtype), route_at_random(load_kernels("triton"), tokens, 4, 2)
    slots = torch.arange(skipped, skipped + 4, dtype=torch.int32, device="cuda")
    expected = gpu.grouped_linear(x, layout, near, None, routing, False)
    assert torch.equal(gpu.grouped_linear(x, layout, far, slots, routing, False), expected)
