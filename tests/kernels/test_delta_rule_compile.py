"""Compiles the Triton delta rule for each kind of card, without one."""

import pytest
import torch

from tests.kernels.delta_steps import Heads, advance, make_step
from tests.kernels.test_triton_compile import assert_fits, card  # noqa: F401


def launch(heads, dtype, runs, padding=0):
    advance("triton", *make_step(heads, runs, dtype, padding).to("meta"))


@pytest.mark.parametrize(
    ("card", "dtype"), [(86, torch.float32), (86, torch.float16), (90, torch.bfloat16)], indirect=["card"]
)
def test_the_kernels_fit(card, dtype):  # noqa: F811
    launch(Heads(1, 3, 128, 128), dtype, [(17, 0, 0)])
    assert len(card.launched) == 5
    assert_fits(card)


@pytest.mark.parametrize("card", [90], indirect=True)
def test_no_batch_compiles_anything_new(card):  # noqa: F811
    for runs, padding in (
        ([(32, 0, 0)], 0),
        ([(1, 0, 0)], 0),
        ([(1, 0, 0)], 15),
        ([(17, 0, 0), (70, 1, 1)], 300),
    ):
        launch(Heads(1, 3, 128, 128), torch.bfloat16, runs, padding)
    assert len({kernel.hash for kernel in card.launched}) == 5
