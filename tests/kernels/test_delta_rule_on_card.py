"""The Triton delta rule at real sizes, in a graph, and at offsets beyond 32 bits."""

from functools import partial

import pytest
import torch

from tests.kernels.delta_steps import Heads, advance, make_step
from tests.kernels.test_delta_rule import MIXED_RUNS, Subject, assert_identical, check
from tests.kernels.test_triton_on_card import require_memory

pytestmark = pytest.mark.gpu

REAL = Heads(16, 48, 128, 128)


@pytest.mark.parametrize("heads", [REAL, Heads(1, 2, 128, 128)], ids=str)
def test_real_sizes(triton_on_card, heads):
    subject = Subject(partial(triton_on_card.call, advance, "triton"), triton_on_card.dtype)
    check(subject, heads, make_step(heads, [*MIXED_RUNS, (200, 1, 10)], subject.dtype, padding=3))


def test_a_long_run_behind_hundreds_of_short_ones(triton_on_card):
    subject = Subject(partial(triton_on_card.call, advance, "triton"), triton_on_card.dtype)
    heads, runs = Heads(1, 2, 16, 16), [(1500 if slot == 290 else 1, slot, slot) for slot in range(300)]
    check(subject, heads, make_step(heads, runs, subject.dtype))


@pytest.mark.parametrize("runs", [[(1, 0, 0)], [(1, n, n) for n in range(40)], MIXED_RUNS], ids=len)
def test_a_replayed_graph_equals_separate_launches(runs):
    """Each layer reads the one before, and all share their states, so a launch that starts early shows."""
    separate = make_step(REAL, runs, torch.bfloat16, padding=2).to("cuda")
    replayed, graph = separate.to("cuda"), torch.cuda.CUDAGraph()

    def run_layers(step, pause):
        for _ in range(4):
            out = advance("triton", *step)[0]
            pause()
            step.qkvz[:, : out.shape[1]] = out
            advance("triton", *step)
            pause()
        return advance("triton", *step)

    expected = run_layers(separate, torch.cuda.synchronize)
    with torch.cuda.graph(graph):
        actual = run_layers(replayed, lambda: None)
    graph.replay()
    assert_identical(actual, expected)


def test_slots_beyond_32_bits():
    require_memory(12)
    near = make_step(REAL, [(1, 0, 0), (70, 1, 2)], torch.bfloat16).to("cuda")
    skipped = 2**31 // near.memories[0].numel() + 1
    recent_inputs, memories = (each.new_empty(skipped + len(each), *each.shape[1:]) for each in near[3:5])
    recent_inputs[skipped:], memories[skipped:] = near[3:5]
    far = near._replace(recent_inputs=recent_inputs, memories=memories, runs=near.runs.clone())
    far.runs[:, 2:] += skipped
    out, *states = advance("triton", *far)
    assert_identical((out, *(each[skipped:] for each in states)), advance("triton", *near))
