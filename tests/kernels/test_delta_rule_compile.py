"""Compiles the Triton delta rule for each kind of card, without one."""

import pytest
import torch

from tests.kernels.delta_steps import Heads, advance, make_step
from tests.kernels.test_triton_compile import assert_fits, card  # noqa: F401

BATCHES = [
    ([(32, 0, 0)], 0),
    ([(1, 0, 0)], 0),
    ([(1, 0, 0)], 1),
    ([(1, 0, 0)], 15),
    ([(17, 0, 0), (70, 1, 1)], 300),
]
# These take too long for every run.
OTHERS = [(86, torch.float32), (90, torch.bfloat16)]


@pytest.mark.parametrize(
    ("card", "dtype"),
    [(86, torch.bfloat16), *(pytest.param(*other, marks=pytest.mark.gpu) for other in OTHERS)],
    indirect=["card"],
    ids=str,
)
def test_six_kernels_fit_and_serve_every_batch(card, dtype):  # noqa: F811
    for runs, padding in BATCHES:
        advance("triton", *make_step(Heads(1, 3, 128, 128), runs, dtype, padding).to("meta"))
    assert len({kernel.hash for kernel in card.launched}) == 6
    assert_fits(card)
