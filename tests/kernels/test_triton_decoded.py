"""The matmul that serves any format with a tile decoder."""

from unittest.mock import patch

import pytest
import torch

from tests.kernels.batches import randn
from tests.kernels.test_triton_experts import decode_nibbles
from tests.kernels.test_triton_layers import assert_close


def nibble_linear(x, codes, scales):
    from engine.kernels.gpu import TileDecoder, decoded, decoded_linear

    rows, columns = len(codes), x.shape[1]
    decoder = TileDecoder(decode_nibbles, rows, (rows, columns, columns // scales.shape[1]))
    with patch.object(decoded, "SCRATCH_BYTES", 100_000):
        return decoded_linear(x, decoder, (codes, scales))


@pytest.mark.parametrize(
    ("tokens", "rows", "columns"),
    [(1, 5, 160), (2, 37, 1696), (17, 70, 160), (65, 37, 544), (256, 37, 96), (257, 300, 160)],
)
def test_decoded_linear(triton_kernels, tokens, rows, columns):
    dtype, generator = triton_kernels.dtype, torch.Generator().manual_seed(0)
    codes = torch.randint(16, (rows, columns), generator=generator, dtype=torch.uint8)
    scales, x = randn(rows, columns // 32, seed=1) / 50, randn(tokens, columns, seed=2, dtype=dtype)
    weight = ((codes.float() - 8) * scales.repeat_interleave(32, 1)).to(dtype)
    actual = triton_kernels.call(nibble_linear, x, codes[:, ::2] | codes[:, 1::2] << 4, scales)
    assert_close(actual, x.double() @ weight.double().T, dtype)
