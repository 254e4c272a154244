"""The GPU kernels of GGUF's scaled types, against the matrices that the `gguf` package reads."""

import pytest
import torch

pytest.importorskip("triton")

from engine.kernels import reference
from engine.kernels.gpu import ring_matmul
from engine.testing.subject import TOLERANCES
from engine_gguf.scaled import gpu
from engine_gguf.scaled.layout import SCHEMES
from engine_gguf.scaled.reference import dequantize
from tests.kernels.batches import randn
from tests.kernels.packed import random_scaled, stack_of
from tests.kernels.test_triton_experts import layout_of
from tests.kernels.test_triton_integers import activations

every_type = pytest.mark.parametrize("type_name", SCHEMES)
with_cuda = pytest.mark.parametrize(
    "triton_kernels",
    [pytest.param(f"cuda-{dtype}", marks=pytest.mark.gpu) for dtype in ("float16", "bfloat16")],
    indirect=True,
)


@pytest.fixture
def without_cuda(monkeypatch):
    """On a card, Triton then takes what the CUDA kernel would."""
    monkeypatch.setattr(ring_matmul, "can_compile", lambda device: False)


def columns_of(type_name, blocks):
    """An odd number of blocks leaves the rows of the small tensors unaligned."""
    return blocks * (64 if type_name == "NVFP4" else SCHEMES[type_name].block)


def assert_close(actual, expected, dtype):
    assert actual.dtype == dtype
    error = TOLERANCES[dtype] * expected.nan_to_num().abs().max().item()
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=error, equal_nan=True)


def check_linear(kernels, weight, tokens):
    layout, tensors, matrix = weight
    x = activations(tokens, layout.columns, kernels.dtype)
    x[1:][-1:] = torch.nan
    assert_close(kernels.call(gpu.linear, x, layout, tensors, True), x.double() @ matrix.double().T, x.dtype)


def check_experts(kernels, stack, tokens, experts, row_per_pair=False):
    (layout, tensors, matrices), logits, slots = stack, randn(tokens, experts), None
    routing = kernels.route(logits, 2, True, layout_of(tokens, padding_rows=tokens > 1))
    if experts != len(matrices):
        slots = torch.arange(experts, dtype=torch.int32).flip(0) % len(matrices)
        slots[logits[0].argmax()] = -1
    x = activations(tokens * (1 + row_per_pair), layout.columns, kernels.dtype)
    x.view(tokens, -1)[routing.experts[:, 0] < 0] = torch.nan
    expected = reference.grouped_linear(x.double(), matrices, slots, routing, True)
    assert_close(
        kernels.call(gpu.grouped_linear, x, layout, tensors, slots, routing, True), expected, x.dtype
    )


@every_type
def test_triton_multiplies(triton_kernels, without_cuda, type_name):
    check_linear(triton_kernels, random_scaled(type_name, 21, columns_of(type_name, 3)), 5)


@pytest.mark.parametrize("type_name", ["Q5_0", "Q6_K"])
@pytest.mark.parametrize("tokens", [1, 129])
def test_triton_with_one_token_and_with_many(triton_16_bit, without_cuda, type_name, tokens):
    check_linear(triton_16_bit, random_scaled(type_name, 5, columns_of(type_name, 1)), tokens)


@pytest.mark.parametrize("type_name", ["Q3_K", "MXFP4"])
@pytest.mark.parametrize(("tokens", "experts", "row_per_pair"), [(1, 3, False), (7, 5, True)])
def test_triton_with_experts(triton_kernels, without_cuda, type_name, tokens, experts, row_per_pair):
    stack = stack_of(random_scaled, 3, type_name, 5, columns_of(type_name, 1))
    check_experts(triton_kernels, stack, tokens, experts, row_per_pair)


@every_type
def test_lookup_rounds_once(triton_kernels, type_name):
    layout, tensors, matrix = random_scaled(type_name, 7, columns_of(type_name, 5))
    dtype = triton_kernels.dtype
    token_ids = torch.tensor([6, 0, 3], dtype=torch.int64 if dtype == torch.float32 else torch.int32)
    rows = triton_kernels.call(gpu.lookup, token_ids, layout, tensors, dtype)
    assert torch.equal(rows, matrix[token_ids].to(dtype))


def test_lookup_stays_inside_the_matrix(triton_kernels):
    layout, tensors, matrix = random_scaled("Q8_0", 3, 32)
    rows = triton_kernels.call(gpu.lookup, torch.tensor([-1, 2**40]), layout, tensors, torch.float32)
    assert torch.equal(rows, matrix[[0, 2]])


def with_scales(type_name, rows, columns, change):
    layout, tensors, _ = random_scaled(type_name, rows, columns)
    change(tensors)
    return layout, tensors, dequantize(layout, tensors)


@pytest.mark.parametrize("type_name", ["Q4_K", "Q6_K"])
def test_subnormal_scales(triton_kernels, type_name):
    weight = with_scales(type_name, 9, 512, lambda tensors: tensors["scales"].uniform_(1e-6, 1e-5))
    check_linear(triton_kernels, weight, 3)


def test_powers_of_two_beyond_float16(triton_kernels):
    def change(tensors):
        # The largest scales have codes of zero, so that the weights themselves stay in range.
        tensors["scales"][:, :5] = torch.tensor([0, 1, 90, 150, 254])
        tensors["codes"][:, 24:40] = 0

    check_linear(triton_kernels, with_scales("MXFP4", 9, 256, change), 3)


@pytest.mark.parametrize(
    "triton_kernels", [pytest.param("cuda-bfloat16", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize("exponent", [40, 200])
def test_bfloat16_keeps_the_range_of_powers_of_two(triton_kernels, exponent):
    weight = with_scales("MXFP4", 9, 256, lambda tensors: tensors["scales"].fill_(exponent))
    check_linear(triton_kernels, weight, 3)


@with_cuda
@every_type
def test_cuda_multiplies(triton_kernels, type_name):
    weight = random_scaled(type_name, 75, columns_of(type_name, 13 if "K" in type_name else 37))
    for tokens in 1, 11, 50:
        check_linear(triton_kernels, weight, tokens)


@with_cuda
@every_type
def test_cuda_with_experts(triton_kernels, type_name):
    stack = stack_of(random_scaled, 3, type_name, 37, columns_of(type_name, 3))
    check_experts(triton_kernels, stack, 7, 5)


@with_cuda
@pytest.mark.parametrize(
    ("type_name", "columns"), [("Q4_0", 32), ("Q5_1", 576), ("Q8_0", 896), ("Q4_K", 256)]
)
def test_cuda_on_both_sides_of_every_threshold(triton_kernels, type_name, columns):
    weight = random_scaled(type_name, 132, columns)
    for tokens in 2, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 1024, 1025:
        check_linear(triton_kernels, weight, tokens)


@with_cuda
@pytest.mark.parametrize(
    ("tokens", "experts"), [(1, 4), (2, 40), (12, 40), (16, 4), (32, 4), (60, 4), (250, 4), (520, 5)]
)
def test_cuda_with_more_and_more_pairs(triton_kernels, tokens, experts):
    stack = stack_of(random_scaled, 4, "Q6_K", 200, 4352)
    check_experts(triton_kernels, stack, tokens, experts, row_per_pair=tokens % 4 == 0)
