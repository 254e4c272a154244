"""Compiles, without a GPU, what the CUDA kernel of grouped integers would launch on each kind of card."""

from itertools import product

import pytest
import torch

from engine.kernels import IntLayout

pytest.importorskip("triton")

from engine.kernels.gpu import int_matmul, nvrtc, ring_matmul
from engine.kernels.gpu.launch import Card

CARDS = {
    80: Card(multiprocessors=108, is_large=False, overlaps_launches=False),
    86: Card(multiprocessors=28, is_large=False, overlaps_launches=False),
    90: Card(multiprocessors=132, is_large=True, overlaps_launches=True, has_warpgroups=True),
    120: Card(multiprocessors=170, is_large=False, overlaps_launches=True),
}


def plan(card, rows, bits, group_size, dtype, tokens, experts):
    layout = IntLayout(
        bits=bits,
        rows=rows,
        columns=4096,
        stored_columns=4096,
        group_size=group_size,
        num_groups=4096 // group_size,
        is_reordered=False,
    )
    return ring_matmul.plan(card, int_matmul.packing_of(layout, dtype), dtype, tokens, experts)


@pytest.mark.parametrize("architecture", CARDS)
@pytest.mark.parametrize(
    "case",
    [
        (6144, 4, 128, torch.float16, 1, 0),
        (28_672, 8, 32, torch.bfloat16, 16, 0),
        (1540, 3, 64, torch.bfloat16, 8, 8),
    ],
    ids=str,
)
def test_it_compiles(architecture, case):
    """The source asserts that its stages fit in the shared memory that was planned."""
    if architecture not in nvrtc.architectures():
        pytest.skip(f"needs an NVRTC that knows sm_{architecture}")
    card = CARDS[architecture]
    cubin = int_matmul.KERNEL.compile(plan(card, *case).constants, architecture, card.overlaps_launches)
    assert b"int_matmul" in cubin


@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
def test_every_plan_fits(card):
    batches = 1, 8, 32 if card.is_large else 16
    for rows, bits, tokens, experts in product(range(4, 160_000, 1100), (2, 8), batches, (0, 8)):
        block, constants = plan(card, rows, bits, 32, torch.float16, tokens, experts)
        assert constants["SHARED_BYTES"] <= (227 if card.is_large else 99) << 10
        assert block.threads <= 1024
