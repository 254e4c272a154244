"""The Triton kernels of GGUF's grid types, on shapes that the conformance kit's samples do not have."""

from functools import partial

import pytest
import torch

from engine.testing.subject import TOLERANCES
from engine_gguf.grids.layout import SCHEMES
from tests.kernels.packed import random_grids


def on_gpu(operation, *arguments):
    from engine_gguf.grids import gpu

    return getattr(gpu, operation)(*arguments)


@pytest.mark.parametrize("type_name", SCHEMES)
def test_lookup_and_linear(type_name, triton_kernels):
    lookup, linear = (partial(triton_kernels.call, partial(on_gpu, name)) for name in ("lookup", "linear"))
    (layout, tensors, matrix), dtype = random_grids(type_name, 21, 768), triton_kernels.dtype
    rows = torch.tensor([20, 0, 7, 20])
    assert lookup(rows, layout, tensors, dtype).equal(matrix[rows].to(dtype))
    for tokens in (1, 5):
        x = torch.randn(tokens, 768, generator=torch.Generator().manual_seed(0)).to(dtype)
        expected = x.float() @ matrix.T
        error = linear(x, layout, tensors, True) - expected
        assert error.abs().max() <= TOLERANCES[dtype] * expected.abs().max()
