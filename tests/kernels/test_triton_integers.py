"""The GPU kernels of grouped integers, against the matrices that they stand for."""

import pytest
import torch

from engine.kernels import Routing, reference
from tests.kernels.batches import randn
from tests.kernels.packed import random_integers, stack_of
from tests.kernels.test_triton_experts import layout_of
from tests.kernels.test_triton_layers import assert_close

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
# Rows, columns, bits, group size, whether reordered, and the scales' dtype if it is not the activations'.
# On a card, the CUDA kernel takes these when the tokens are few.
REGULAR = [
    (36, 1152, 4, 128, False, None),
    (20, 1184, 4, 96, False, F32),
    (70, 300, 4, 32, True, BF16),
    (44, 1088, 2, 64, False, F16),
    (52, 1152, 3, 256, False, None),
    (10, 1152, 4, 32, False, None),
    (6, 384, 4, 32, False, F32),
    (12, 1056, 8, 1056, False, None),
]
IRREGULAR = [
    (37, 160, 4, 32, False, None),
    (21, 75, 4, 24, False, F16),
    (5, 150, 4, None, True, BF16),
    (9, 100, 2, 16, False, F32),
    (7, 200, 3, None, True, F32),
    (18, 70, 8, 8, True, F16),
]


def activations(tokens, columns, dtype):
    """With a mean, and an outlier."""
    x = randn(tokens, columns, seed=1) / 2 + 0.25
    x[:, 3] = 20
    return x.to(dtype)


def options_of(matrix, dtype):
    return (*matrix[:-1], matrix[-1] or dtype)


def check_linear(kernels, tokens, matrix):
    layout, tensors, weight = random_integers(*options_of(matrix, kernels.dtype))
    x = activations(tokens, layout.columns, kernels.dtype)
    x[1:][-1:] = torch.nan
    assert_close(kernels.int_linear(x, layout, tensors, True), x.double() @ weight.double().T, x.dtype)


@pytest.mark.parametrize("matrix", REGULAR + IRREGULAR, ids=str)
def test_every_layout(triton_kernels, matrix):
    check_linear(triton_kernels, 5, matrix)


@pytest.mark.parametrize("matrix", IRREGULAR[1:], ids=str)
def test_one_token(triton_16_bit, matrix):
    check_linear(triton_16_bit, 1, matrix)


@pytest.mark.parametrize("matrix", REGULAR, ids=str)
@pytest.mark.parametrize("tokens", [1, 12, 40, 300])
def test_regular_layouts_on_every_path(triton_on_card, tokens, matrix):
    check_linear(triton_on_card, tokens, matrix)


@pytest.mark.parametrize("tokens", [2, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 256, 257])
def test_both_sides_of_every_threshold(triton_16_bit, tokens):
    check_linear(triton_16_bit, tokens, (36, 256, 4, 128, False, None))


def test_reordering_a_row_of_several_pieces(triton_on_card):
    check_linear(triton_on_card, 3, (4, 35_001, 4, 128, True, None))


def check_experts(kernels, tokens, experts, matrix, row_per_pair=False):
    dtype, top_k, logits = kernels.dtype, 2, randn(tokens, experts)
    layout, tensors, weights = stack_of(random_integers, 4, *options_of(matrix, dtype))
    routing = kernels.route(logits, top_k, True, layout_of(tokens, padding_rows=tokens > 1))
    slots = None
    if experts != len(weights):
        slots = torch.arange(experts, dtype=torch.int32).flip(0) % len(weights)
        slots[logits[0].argmax()] = -1
    x = activations(tokens * top_k if row_per_pair else tokens, layout.columns, dtype)
    x.view(tokens, -1)[routing.experts[:, 0] < 0] = torch.nan
    expected = reference.grouped_linear(x.double(), weights, slots, routing, True)
    assert_close(kernels.int_grouped_linear(x, layout, tensors, slots, routing, True), expected, dtype)


@pytest.mark.parametrize("matrix", [(10, 100, 4, 32, True, BF16), IRREGULAR[4]], ids=str)
@pytest.mark.parametrize(("tokens", "experts", "row_per_pair"), [(1, 4, False), (2, 17, True), (7, 5, False)])
def test_experts(triton_kernels, tokens, experts, row_per_pair, matrix):
    check_experts(triton_kernels, tokens, experts, matrix, row_per_pair)


@pytest.mark.parametrize("matrix", REGULAR[3:], ids=str)
@pytest.mark.parametrize("tokens", [1, 12])
def test_experts_of_other_widths(triton_on_card, tokens, matrix):
    check_experts(triton_on_card, tokens, 5, matrix)


@pytest.mark.parametrize("tokens", [8, 9, 16, 17, 33, 65])
def test_experts_with_more_and_more_pairs(triton_16_bit, tokens):
    check_experts(triton_16_bit, tokens, 6, (36, 128, 4, 64, False, None))


def test_experts_of_no_tokens(triton_kernels):
    layout, tensors, _ = stack_of(random_integers, 4, 10, 100, 4, 32, True)
    routing = Routing(torch.zeros(0, 2, dtype=torch.int32), torch.zeros(0, 2), 4)
    x = torch.zeros(0, layout.columns, dtype=triton_kernels.dtype)
    assert triton_kernels.int_grouped_linear(x, layout, tensors, None, routing, True).shape == (0, 10)
