"""The blocks that consumer cards get, which neither a large card nor the interpreter would otherwise run."""

from importlib import import_module

import pytest
import torch

pytest.importorskip("triton")

from engine.kernels.gpu.launch import Card
from tests.kernels.batches import Heads, make_layout, randn
from tests.kernels.test_triton_experts import check_grouped, layout_of
from tests.kernels.test_triton_layers import MIXED_RUNS, check_attention

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.parametrize("triton_on_card", ["cuda-float16", "cuda-bfloat16"], indirect=True),
]


@pytest.fixture(autouse=True, params=[(28, False), (170, True)], ids=["ampere", "blackwell"])
def small_card(request, monkeypatch):
    multiprocessors, overlaps = request.param
    card = Card(multiprocessors, False, overlaps and torch.cuda.get_device_capability() >= (9, 0))
    for name in "paged_attention", "grouped":
        monkeypatch.setattr(import_module(f"engine.kernels.gpu.{name}"), "card_of", lambda device: card)


@pytest.mark.parametrize("heads", [Heads(8, 2, 128), Heads(12, 2, 256), Heads(8, 1, 512)], ids=str)
def test_attention(triton_on_card, heads):
    for runs in MIXED_RUNS, [(3000, 1)], [(2040, 20)]:
        check_attention(triton_on_card, runs, make_layout(runs), heads, 16, None, None)


def test_dense_experts_with_many_pairs_each(triton_on_card):
    check_grouped(triton_on_card, triton_on_card.route(randn(300, 3), 2, True, layout_of(300)), (259, 200))
