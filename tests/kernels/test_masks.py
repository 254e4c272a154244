"""Each kernel set's masking against NumPy's reading of the bits."""

import numpy as np
import pytest
import torch

from engine.kernels import load_kernels
from tests.kernels.batches import randn

SIZES = [3, 64, 4099]


def mask(name, logits, masks, mask_of):
    load_kernels(name).mask_logits(logits, masks, mask_of)
    return logits


def check(run, size):
    masks = np.random.default_rng(0).integers(-(2**31), 2**31, (6, -(-size // 32)), np.int32)
    masks[0], masks[1], masks[2, ::2] = -1, 0, -1
    logits, mask_of = randn(7, size), [5, 0, 1, 2, 5, 3, 1]
    allowed = np.unpackbits(masks[mask_of].view(np.uint8), axis=1, bitorder="little")[:, :size]
    found = run(logits.clone(), torch.from_numpy(masks), torch.tensor(mask_of, dtype=torch.int32))
    np.testing.assert_array_equal(found, np.where(allowed, logits, -np.inf))


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", ["torch", "numba"])
def test_on_the_cpu(name, size):
    check(lambda *tensors: mask(name, *tensors), size)


@pytest.mark.parametrize("size", SIZES)
def test_in_triton(triton_sampler, size):
    check(lambda *tensors: triton_sampler.call(mask, "triton", *tensors), size)
