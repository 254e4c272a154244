"""The norm that is added to a residual, against torch's own."""

import pytest
import torch
from torch.nn import functional

from engine.kernels import load_kernels
from tests.kernels.batches import randn
from tests.kernels.test_triton_layers import assert_close

SCALES = [None, torch.tensor([0.3])]


def check(kernels, dtype, shape, scale):
    x, residual = (randn(*shape, seed=seed, dtype=dtype) for seed in (0, 1))
    weight = randn(shape[1], seed=2)
    expected = residual + functional.rms_norm(x.float(), shape[1:], weight, 0.5)
    actual = kernels.rms_norm_onto(x, weight, 0.5, residual, scale)
    assert_close(actual, expected if scale is None else expected * scale, dtype)


@pytest.mark.parametrize("scale", SCALES, ids=["plain", "scaled"])
@pytest.mark.parametrize("name", ["torch", "numba"])
def test_on_a_cpu(name, scale):
    check(load_kernels(name), torch.float32, (9, 77), scale)


@pytest.mark.parametrize("scale", SCALES, ids=["plain", "scaled"])
def test_in_triton(triton_kernels, scale):
    check(triton_kernels, triton_kernels.dtype, (3, 2816), scale)
