"""The Triton delta rule at real sizes, in a graph, and at offsets beyond 32 bits."""

from functools import partial
from importlib import import_module

import pytest
import torch

from engine.kernels import load_kernels
from tests.kernels.delta_steps import Heads, Step, advance, make_step
from tests.kernels.test_delta_rule import MIXED_RUNS, Subject, assert_identical, check
from tests.kernels.test_triton_on_card import on_card, require_memory

pytestmark = pytest.mark.gpu

REAL = Heads(16, 48, 128, 128)


@pytest.mark.parametrize("heads", [REAL, Heads(1, 2, 128, 128)], ids=str)
def test_real_sizes(triton_on_card, heads):
    subject = Subject(partial(triton_on_card.call, advance, "triton"), triton_on_card.dtype)
    check(subject, heads, make_step(heads, [*MIXED_RUNS, (200, 1, 10)], subject.dtype, padding=3))


def test_the_launches_of_a_smaller_card(monkeypatch):
    from engine.kernels.gpu.launch import Card

    small = Card(multiprocessors=82, is_large=False, overlaps_launches=False)
    monkeypatch.setattr(import_module("engine.kernels.gpu.delta_rule"), "card_of", lambda device: small)
    heads, dtype = Heads(1, 2, 128, 128), torch.bfloat16
    subject = Subject(
        lambda *step: [part.cpu() for part in advance("triton", *Step(*step).to("cuda"))], dtype
    )
    check(subject, heads, make_step(heads, [*MIXED_RUNS, (200, 1, 10)], dtype, padding=3))


def test_a_long_run_behind_hundreds_of_short_ones(triton_on_card):
    subject = Subject(partial(triton_on_card.call, advance, "triton"), triton_on_card.dtype)
    heads, runs = Heads(1, 2, 16, 16), [(1500 if slot == 290 else 1, slot, slot) for slot in range(300)]
    check(subject, heads, make_step(heads, runs, subject.dtype))


@pytest.mark.parametrize("runs", [[(1, 0, 0)], [(1, n, n) for n in range(40)], MIXED_RUNS], ids=len)
def test_a_replayed_graph_equals_separate_launches(runs):
    """Each layer's inputs are projected from the one before, so a launch that starts too early shows."""
    kernels, graph = load_kernels("triton"), torch.cuda.CUDAGraph()
    step = make_step(REAL, runs, torch.bfloat16, padding=len(runs) // 4)
    widths, size = (step.qkvz.shape[1], step.ba.shape[1]), REAL.widths[3]
    to_qkvz, to_ba = (on_card(width, size, seed=width) / size**0.5 for width in widths)

    def run_layers(layers, pause):
        x = advance("triton", *layers[0])[0]
        for layer in layers[1:]:
            pause()
            ba, qkvz = kernels.linear(x, to_ba, False), kernels.linear(x, to_qkvz, False)
            pause()
            x = advance("triton", qkvz, ba, *layer[2:])[0]
        return x, [layer[3:5] for layer in layers]

    separate, replayed = ([step.to("cuda") for _ in range(4)] for _ in range(2))
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda.synchronize()
        for _ in range(2):
            expected = run_layers(separate, torch.cuda.synchronize)
    with torch.cuda.graph(graph, stream=stream):
        actual = run_layers(replayed, lambda: None)
    for _ in range(2):
        graph.replay()
    assert_identical(actual, expected)
    assert actual[0].isfinite().all()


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
