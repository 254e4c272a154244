"""The matmul that serves any format with a tile decoder."""

from unittest.mock import patch

import pytest
import torch

from tests.kernels.batches import randn
from tests.kernels.test_triton_experts import decode_nibbles, tl, triton
from tests.kernels.test_triton_layers import assert_close


def nibble_linear(x, codes, scales):
    from engine.kernels.gpu import TileDecoder, decoded, decoded_linear

    rows, columns = len(codes), x.shape[1]
    decoder = TileDecoder(decode_nibbles, rows, (rows, columns, columns // scales.shape[1]))
    with patch.object(decoded, "SCRATCH_BYTES", 100_000):
        return decoded_linear(x, decoder, (codes, scales))


@pytest.mark.parametrize(
    ("tokens", "rows", "columns"),
    [(1, 5, 160), (2, 37, 1184), (17, 70, 160), (65, 37, 1120), (128, 37, 96), (129, 270, 160)],
)
def test_decoded_linear(triton_16_bit, tokens, rows, columns):
    dtype, generator = triton_16_bit.dtype, torch.Generator().manual_seed(0)
    codes = torch.randint(16, (rows, columns), generator=generator, dtype=torch.uint8)
    scales, x = randn(rows, columns // 32, seed=1) / 50, randn(tokens, columns, seed=2, dtype=dtype)
    weight = ((codes.float() - 8) * scales.repeat_interleave(32, 1)).to(dtype)
    actual = triton_16_bit.call(nibble_linear, x, codes[:, ::2] | codes[:, 1::2] << 4, scales)
    assert_close(actual, x.double() @ weight.double().T, dtype)


@triton.jit
def decode_sum(
    tensors, slot, rows, first_column, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """The sum of four float32 matrices: more than any card can stage."""
    terms = tensors[0] + rows * COLUMNS + first_column + tl.arange(0, WIDTH)[None, :]
    tile = tl.load(terms)
    for term in tl.static_range(1, 4):
        tile += tl.load(terms + term * ROWS * COLUMNS)
    return tile


def sum_linear(x, terms):
    from engine.kernels.gpu import TileDecoder, decoded_linear

    return decoded_linear(x, TileDecoder(decode_sum, terms.shape[1], tuple(terms.shape[1:])), (terms,))


def test_a_decoder_that_loads_too_much_to_be_pipelined(triton_16_bit):
    terms, x = randn(4, 70, 512) / 50, randn(100, 512, seed=1, dtype=triton_16_bit.dtype)
    weight = (terms[0] + terms[1] + terms[2] + terms[3]).to(x.dtype)
    assert_close(triton_16_bit.call(sum_linear, x, terms), x.double() @ weight.double().T, x.dtype)
