"""The kernels of GGUF's grid types, on shapes that the conformance kit's samples do not have."""

from functools import partial

import pytest
import torch

from engine.testing.subject import TOLERANCES
from engine_gguf.grids import cpu
from engine_gguf.grids.layout import SCHEMES, Layout
from engine_gguf.grids.repack import repack
from tests.support.ggml import random_blocks


def random_grids(type_name, rows, columns):
    stored, matrix = random_blocks(type_name, rows, columns)
    return Layout(SCHEMES[type_name], rows, columns), repack(type_name, stored), matrix


def on_gpu(operation, *arguments):
    from engine_gguf.grids import gpu

    return getattr(gpu, operation)(*arguments)


def run_on_gpu(triton_kernels, operation):
    return partial(triton_kernels.call, partial(on_gpu, operation))


def check(lookup, linear, type_name, dtype):
    layout, tensors, matrix = random_grids(type_name, 21, 768)
    rows = torch.tensor([20, 0, 7, 20])
    assert lookup(rows, layout, tensors, dtype).equal(matrix[rows].to(dtype))
    for tokens in (1, 5):
        x = torch.randn(tokens, 768, generator=torch.Generator().manual_seed(0)).to(dtype)
        expected = x.float() @ matrix.T
        error = linear(x, layout, tensors, True) - expected
        assert error.abs().max() <= TOLERANCES[dtype] * expected.abs().max()


@pytest.mark.parametrize("type_name", SCHEMES)
def test_numba(type_name):
    check(cpu.lookup, cpu.linear, type_name, torch.float32)


@pytest.mark.parametrize("type_name", SCHEMES)
def test_triton(type_name, triton_kernels):
    lookup, linear = (run_on_gpu(triton_kernels, name) for name in ("lookup", "linear"))
    check(lookup, linear, type_name, triton_kernels.dtype)
