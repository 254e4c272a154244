"""The Triton kernels of a mixture of experts against the reference."""

import pytest
import torch

from engine.kernels import Routing, reference
from tests.kernels.batches import make_layout, randn
from tests.kernels.test_triton_layers import assert_close

triton = pytest.importorskip("triton")
tl = triton.language


def layout_of(tokens, padding_rows=0):
    return make_layout([(0, tokens - padding_rows)], padding_rows)


def check_route(kernels, logits, top_k, renormalize, padding_rows=0):
    arguments = logits.to(kernels.dtype), top_k, renormalize, layout_of(len(logits), padding_rows)
    actual, expected = kernels.route(*arguments), reference.route(*arguments)
    torch.testing.assert_close(actual.experts, expected.experts, rtol=0, atol=0)
    torch.testing.assert_close(actual.shares, expected.shares, rtol=1e-5, atol=1e-7, equal_nan=True)
    assert actual.num_experts == logits.shape[1]


@pytest.mark.parametrize(
    ("experts", "top_k", "renormalize"),
    [(1, 1, False), (5, 5, True), (8, 1, True), (60, 6, False), (128, 8, True), (515, 3, False)],
)
def test_route(triton_kernels, experts, top_k, renormalize):
    logits = 3 * randn(4, experts)
    # Ties, among them zeros of both signs.
    logits[1], logits[2] = logits[1].round(), 0 * logits[2]
    logits[3] = torch.nan
    check_route(triton_kernels, logits, top_k, renormalize, padding_rows=1)


@pytest.mark.parametrize("renormalize", [False, True])
def test_route_with_logits_that_are_not_finite(triton_kernels, renormalize):
    logits = randn(6, 6)
    logits[0], logits[1], logits[2] = torch.nan, torch.inf, -torch.inf
    logits[3, 1:], logits[4, 2], logits[4, 4], logits[5, 3] = -torch.inf, torch.inf, -torch.nan, torch.inf
    check_route(triton_kernels, logits, 4, renormalize)


def test_route_tells_the_closest_logits_apart(triton_kernels):
    ones = torch.ones(2, 512, dtype=triton_kernels.dtype)
    ones[1] = -1
    ones[:, -3:] = ones[:, -3:].nextafter(ones[:, -3:] + 1)
    check_route(triton_kernels, ones, 10, True)


def test_grouped_linear_of_no_tokens(triton_kernels):
    routing = Routing(torch.zeros(0, 2, dtype=torch.int32), torch.zeros(0, 2), 4)
    x, weights = (randn(*shape, dtype=triton_kernels.dtype) for shape in [(0, 16), (4, 10, 16)])
    assert triton_kernels.grouped_linear(x, weights, None, routing, True).shape == (0, 10)


def check_grouped(kernels, routing, shape, slots=None, row_per_pair=False):
    dtype, experts, (tokens, top_k) = kernels.dtype, routing.num_experts, routing.experts.shape
    x = randn(tokens * top_k if row_per_pair else tokens, shape[1], seed=1, dtype=dtype)
    x.view(tokens, -1)[routing.experts[:, 0] < 0] = torch.nan
    weights = randn(experts, *shape, seed=2, dtype=dtype) / shape[1] ** 0.5
    used = routing.experts[routing.experts >= 0]
    weights[~torch.isin(torch.arange(experts), used if slots is None else slots[used])] = torch.nan
    expected = reference.grouped_linear(x.double(), weights, slots, routing, True)
    assert_close(kernels.grouped_linear(x, weights, slots, routing, True), expected, dtype)


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "shape"),
    [
        (1, 1, 1, (3, 7)),
        (1, 8, 3, (5, 2120)),
        (2, 60, 3, (19, 100)),
        (5, 7, 3, (75, 136)),
        (9, 3, 3, (64, 256)),
        (40, 5, 2, (131, 70)),
        (70, 2, 2, (259, 72)),
    ],
    ids=str,
)
def test_grouped_linear(triton_kernels, tokens, experts, top_k, shape):
    routing = triton_kernels.route(randn(tokens, experts), top_k, True, layout_of(tokens))
    check_grouped(triton_kernels, routing, shape)


@pytest.mark.parametrize(("tokens", "experts", "padding_rows"), [(2, 60, 1), (7, 6, 2), (40, 6, 37)])
def test_grouped_linear_with_padding_and_absent_experts(triton_kernels, tokens, experts, padding_rows):
    logits, slots = randn(tokens, experts), torch.arange(experts, dtype=torch.int32).roll(2)
    slots[logits[0].argmax()] = -1
    routing = triton_kernels.route(logits, 3, True, layout_of(tokens, padding_rows))
    check_grouped(triton_kernels, routing, (21, 40), slots, row_per_pair=True)


def test_grouped_linear_when_all_tokens_choose_alike(triton_kernels):
    from engine.kernels.gpu.routing import sort_pairs

    # More tiles of one expert than run abreast, and more pairs than are sorted at once.
    logits = torch.tensor([[0.0, 1, 0, 1]]).repeat(2200, 1)
    routing = reference.route(logits, 2, True, layout_of(2200, padding_rows=3))
    check_grouped(triton_kernels, triton_kernels.call(sort_pairs, routing), (70, 8))


@pytest.mark.parametrize(("top_k", "width"), [(1, 5), (3, 1100), (11, 64)])
def test_mix_experts(triton_kernels, top_k, width):
    routing = reference.route(randn(3, 12), top_k, False, layout_of(3, padding_rows=1))
    outputs = 10 * randn(3 * top_k, width, dtype=triton_kernels.dtype)
    expected = reference.mix_experts(outputs.float(), routing)
    assert_close(triton_kernels.mix_experts(outputs, routing), expected, outputs.dtype)


@triton.jit
def decode_nibbles(
    tensors,
    slot,
    rows,
    first_column,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
):
    """Two 4-bit codes to a byte, centred on 8, and a scale for each group of columns."""
    codes, scales = tensors
    rows = slot * ROWS + rows
    pairs = first_column // 2 + tl.arange(0, WIDTH // 2)[None, :]
    groups = first_column // GROUP + tl.arange(0, max(WIDTH // GROUP, 1))[None, :]
    packed = tl.load(codes + rows * (COLUMNS // 2) + pairs, pairs < COLUMNS // 2, 0)
    scale = tl.load(scales + rows * (COLUMNS // GROUP) + groups, groups < COLUMNS // GROUP, 0.0)
    centred = tl.interleave(packed & 15, packed >> 4).to(tl.float32) - 8
    by_group = centred.reshape(rows.shape[0], groups.shape[1], min(WIDTH, GROUP))
    return (by_group * scale[:, :, None]).reshape(rows.shape[0], WIDTH)


def multiply_nibbles(x, codes, scales, slots, routing):
    from engine.kernels.gpu import TileDecoder, decoded_grouped_linear

    rows, columns = codes.shape[1], x.shape[1]
    decoder = TileDecoder(decode_nibbles, rows, (rows, columns, columns // scales.shape[2]))
    return decoded_grouped_linear(x, decoder, (codes, scales), slots, routing)


@pytest.mark.parametrize("tokens", [1, 6, 20, 70])
def test_a_format_supplies_its_own_tile_decoder(triton_kernels, tokens):
    dtype, slots = triton_kernels.dtype, torch.tensor([2, -1, 0, 1], dtype=torch.int32)
    codes = torch.randint(16, (3, 37, 160), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    scales, x = randn(3, 37, 5, seed=1) / 50, randn(tokens, 160, seed=2, dtype=dtype)
    weights = ((codes.float() - 8) * scales.repeat_interleave(32, 2)).to(dtype)
    routing = triton_kernels.route(randn(tokens, 4), 3, True, layout_of(tokens))
    packed = codes[..., ::2] | codes[..., 1::2] << 4
    actual = triton_kernels.call(multiply_nibbles, x, packed, scales, slots, routing)
    assert_close(actual, reference.grouped_linear(x.double(), weights, slots, routing, True), dtype)
