"""Compiles, without a GPU, what the CUDA kernel of grouped integers would launch on each kind of card."""

from itertools import product

import pytest
import torch

from engine.kernels import IntLayout

pytest.importorskip("triton")

from engine.kernels.gpu import int_matmul, nvrtc
from engine.kernels.gpu.launch import Card

CARDS = {
    80: Card(multiprocessors=108, is_large=False, overlaps_launches=False),
    86: Card(multiprocessors=28, is_large=False, overlaps_launches=False),
    90: Card(multiprocessors=132, is_large=True, overlaps_launches=True),
    120: Card(multiprocessors=170, is_large=False, overlaps_launches=True),
}


def plan(card, rows, bits, group_size, dtype, tokens, pairs_per_row):
    layout = IntLayout(
        bits=bits,
        rows=rows,
        columns=4096,
        stored_columns=4096,
        group_size=group_size,
        num_groups=4096 // group_size,
        is_reordered=False,
    )
    return int_matmul.plan(card, layout, dtype, dtype, tokens, pairs_per_row)


@pytest.mark.parametrize("architecture", CARDS)
@pytest.mark.parametrize(
    "case",
    [
        (6144, 4, 128, torch.float16, 1, None),
        (28_672, 8, 32, torch.bfloat16, 16, None),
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
def test_every_plan_fits_and_covers_the_rows(card):
    batches = 1, 8, 32 if card.is_large else 16
    for rows, bits, tokens, pairs_per_row in product(range(4, 160_000, 1100), (2, 8), batches, (None, 2)):
        constants, blocks, threads = plan(card, rows, bits, 32, torch.float16, tokens, pairs_per_row)
        assert constants["SHARED_BYTES"] <= (227 if card.is_large else 99) << 10
        assert threads <= 1024
        assert 0 <= blocks * 16 * constants["ROW_TILES"] * constants["ROW_WARPS"] - rows < 256


def test_the_next_power_of_two_has_the_same_plan():
    for tokens, power_of_2 in (3, 4), (5, 8), (9, 16), (17, 32):
        first, second = (plan(CARDS[90], 4096, 4, 128, torch.float16, n, None) for n in (tokens, power_of_2))
        assert first == second
