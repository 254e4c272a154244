"""The kernels of FP8 weights, against the matrices that torch's own conversion gives."""

import subprocess
from itertools import product

import pytest
import torch

from engine.kernels import fp8, load_kernels, reference
from engine.kernels.cpu import fp8 as cpu
from engine.kernels.fp8 import STRIP, Fp8Layout, pack_values
from tests.kernels import test_triton_compile as absent
from tests.kernels.batches import copy_to, make_layout, randn
from tests.kernels.packed import stack_of
from tests.kernels.test_triton_experts import layout_of
from tests.kernels.test_triton_integers import activations
from tests.kernels.test_triton_integers_compile import CARDS
from tests.kernels.test_triton_layers import assert_close
from tests.kernels.test_triton_on_card import on_card

triton = pytest.importorskip("triton")

from engine.kernels.gpu import fp8 as gpu  # noqa: E402
from engine.kernels.gpu import nvrtc, ring_matmul  # noqa: E402

card = absent.card
# Rows, columns, and the rows and columns of a group. The last two are padded, which no CUDA kernel takes.
SHAPES = [
    (48, 1184, 16, 128),
    (37, 1056, 1, 1056),
    (80, 352, 16, 352),
    (21, 1152, 1, 96),
    (32, 1344, 16, 256),
    (19, 75, 1, 96),
    (16, 1100, 16, 64),
]


def layout_for(rows, columns, group_rows, group_columns):
    return Fp8Layout(rows=rows, columns=columns, group_rows=group_rows, group_columns=group_columns)


def random_fp8(rows, columns, group_rows, group_columns, seed=0, device="cpu"):
    layout = layout_for(rows, columns, group_rows, group_columns)
    drawn = {"generator": torch.Generator(device).manual_seed(seed), "device": device}
    values = (64 * torch.randn(rows, columns, **drawn)).to(torch.float8_e4m3fn)
    scales = (torch.rand(layout.scales_shape, **drawn) + 0.2) / 256 / columns**0.5
    each = scales.repeat_interleave(group_rows, 0).repeat_interleave(group_columns, 1)[:, :columns]
    return layout, {"codes": pack_values(values), "scales": scales}, values.float() * each


def every_code(group_columns):
    """Each row has them all, but for the two that stand for NaN. No weight needs rounding in 16 bits."""
    codes = (torch.arange(256) + 17 * torch.arange(16)[:, None]).to(torch.uint8)
    values = codes.where(codes & 127 < 127, 0).view(torch.float8_e4m3fn)
    layout = layout_for(16, 256, 1, group_columns)
    scales = (2.0 ** torch.arange(-9, 7))[:, None].repeat(1, layout.num_groups)
    return layout, {"codes": pack_values(values), "scales": scales}, values.float() * scales[:, :1]


@pytest.mark.parametrize("kernels", [fp8, cpu], ids=["torch", "numba"])
class TestOnCpu:
    def test_every_code(self, kernels):
        layout, tensors, matrix = every_code(STRIP)
        assert torch.equal(kernels.linear(torch.eye(256), layout, tensors, False), matrix.T)

    @pytest.mark.parametrize("shape", SHAPES, ids=str)
    def test_every_layout(self, kernels, shape):
        layout, tensors, matrix = random_fp8(*shape)
        assert torch.equal(fp8.dequantize(layout, tensors), matrix)
        for tokens in 1, 2, 7:
            x = activations(tokens, layout.columns, torch.float32)
            assert_close(kernels.linear(x, layout, tensors, False), x.double() @ matrix.double().T, x.dtype)

    @pytest.mark.parametrize("shape", SHAPES[:2], ids=str)
    def test_experts(self, kernels, shape):
        layout, tensors, matrices = stack_of(random_fp8, 3, *shape)
        routing = load_kernels("numba").route(randn(6, 4), 2, True, layout_of(6, padding_rows=1))
        x, slots = randn(6, layout.columns), torch.tensor([2, -1, 0, 1], dtype=torch.int32)
        expected = reference.grouped_linear(x.double(), matrices, slots, routing, True)
        assert_close(kernels.grouped_linear(x, layout, tensors, slots, routing, False), expected, x.dtype)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_only_inexact_batches_are_widened(monkeypatch, shape):
    monkeypatch.setattr(cpu, "MULTIPLIES_BFLOAT16", True)
    monkeypatch.setattr("engine.kernels.cpu.widened._SLAB_WEIGHTS", 20_000)
    layout, tensors, matrix = random_fp8(*shape)
    x = activations(100, layout.columns, torch.float32)
    rounded = x.bfloat16().double() @ matrix.bfloat16().double().T
    torch.testing.assert_close(cpu.linear(x, layout, tensors, False).double(), rounded, atol=1e-5, rtol=2**-8)
    assert_close(cpu.linear(x, layout, tensors, True), x.double() @ matrix.double().T, x.dtype)


def check_linear(kernels, tokens, shape):
    layout, tensors, matrix = random_fp8(*shape)
    x = activations(tokens, layout.columns, kernels.dtype)
    x[1:][-1:] = torch.nan
    assert_close(kernels.call(gpu.linear, x, layout, tensors, False), x.double() @ matrix.double().T, x.dtype)


def check_experts(kernels, tokens, shape):
    layout, tensors, matrices = stack_of(random_fp8, 4, *shape)
    routing = kernels.route(randn(tokens, 5), 2, True, layout_of(tokens, padding_rows=tokens > 1))
    x = activations(tokens, layout.columns, kernels.dtype)
    slots = torch.tensor([3, 0, -1, 2, 1], dtype=torch.int32)
    expected = reference.grouped_linear(x.double(), matrices, slots, routing, True)
    assert_close(
        kernels.call(gpu.grouped_linear, x, layout, tensors, slots, routing, False), expected, x.dtype
    )


@pytest.mark.parametrize("group_columns", [STRIP, 256])
@pytest.mark.parametrize("tokens", [8, 256])
def test_every_code_in_triton(triton_16_bit, group_columns, tokens):
    layout, tensors, matrix = every_code(group_columns)
    x = torch.eye(256, dtype=triton_16_bit.dtype)[:tokens]
    assert torch.equal(triton_16_bit.call(gpu.linear, x, layout, tensors, False).float(), matrix.T[:tokens])


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_layout_in_triton(triton_16_bit, shape):
    check_linear(triton_16_bit, 5, shape)


@pytest.mark.parametrize(("tokens", "shape"), [(1, SHAPES[5]), (7, (32, 160, 16, 64))], ids=str)
def test_experts_in_triton(triton_kernels, tokens, shape):
    check_experts(triton_kernels, tokens, shape)


@pytest.mark.parametrize("shape", [*SHAPES[:4], SHAPES[-1]], ids=str)
@pytest.mark.parametrize("tokens", [1, 12, 40, 300, 1100])
def test_every_path(triton_on_card, tokens, shape):
    check_linear(triton_on_card, tokens, shape)


@pytest.mark.parametrize("shape", SHAPES[:2], ids=str)
@pytest.mark.parametrize("tokens", [1, 12, 60, 400])
def test_experts_on_every_path(triton_on_card, tokens, shape):
    check_experts(triton_on_card, tokens, shape)


def check_on_card(shape, dtype, batches):
    layout, tensors, matrix = random_fp8(*shape, device="cuda")
    for tokens in batches:
        x = on_card(tokens, layout.columns, dtype=dtype)
        actual = gpu.linear(x, layout, tensors, False)
        assert_close(actual, x.double() @ matrix.double().T, dtype)
        assert all(torch.equal(gpu.linear(x, layout, tensors, False), actual) for _ in range(5))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((4100, 5280, 1, 5280), torch.float16),
        ((28_688, 1152, 16, 128), torch.bfloat16),
        ((4112, 4160, 16, 128), torch.bfloat16),
        ((10_004, 2176, 1, 32), torch.float16),
    ],
    ids=str,
)
def test_a_matrix_that_fills_the_card(shape, dtype):
    check_on_card(shape, dtype, (1, 7, 16, 30, 64, 128, 600))


@pytest.mark.gpu
def test_the_blocks_of_a_small_card(monkeypatch):
    monkeypatch.setattr(ring_matmul, "card_of", lambda device: CARDS[86])
    check_on_card((1008, 4256, 16, 128), torch.bfloat16, (1, 16, 40, 200))
    check_on_card((11_004, 640, 1, 640), torch.float16, (7, 100))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 12, 64, 1500])
def test_experts_that_fill_the_card(tokens):
    layout, tensors, matrices = stack_of(random_fp8, 16, 1008, 2176, 16, 128, device="cuda")
    x, logits = on_card(tokens, 2176), on_card(tokens, 16)
    # This expert gets several times the pairs that the others do.
    logits[:, 5] += 10
    routing = load_kernels("triton").route(logits, 3, True, copy_to("cuda", make_layout([(0, tokens)])))
    expected = reference.grouped_linear(x.double(), matrices, None, routing, True)
    assert_close(gpu.grouped_linear(x, layout, tensors, None, routing, False), expected, x.dtype)


def plan(architecture, shape, tokens, experts=0, dtype=torch.bfloat16):
    return ring_matmul.plan(CARDS[architecture], gpu.packing_of(layout_for(*shape)), dtype, tokens, experts)


def compile_for(architecture, *case):
    """The source asserts that its stages fit in the shared memory that was planned."""
    if architecture not in nvrtc.architectures():
        pytest.skip(f"needs an NVRTC that knows sm_{architecture}")
    overlaps = CARDS[architecture].overlaps_launches
    return gpu.KERNEL.compile(plan(architecture, *case).constants, architecture, overlaps)


@pytest.mark.parametrize(
    "case",
    [
        (80, (6150, 2816, 1, 32), 1),
        (86, (6144, 2816, 16, 128), 16),
        (86, (1540, 2816, 1, 2816), 8, 60, torch.float16),
        (120, (4096, 2816, 16, 2816), 1),
    ],
    ids=str,
)
def test_cuda_compiles(case):
    assert b"fp8_matmul" in compile_for(*case)


@pytest.mark.parametrize("group", [(1, 4096), (16, 128)], ids=str)
def test_products_stay_in_flight_while_warpgroups_decode(group, tmp_path):
    """The assembler would wait for each product if it ran short of registers."""
    cubin = tmp_path / "kernel.cubin"
    cubin.write_bytes(compile_for(90, (28_672, 4096, *group), 64))
    assembly = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", cubin], text=True)
    assert "WARPGROUP.DEPBAR.LE gsb0, 0x1" in assembly


@pytest.mark.parametrize("architecture", CARDS)
def test_small_batches_always_have_a_plan(architecture):
    groups = (1, 4096), (16, 128), (1, 32)
    for rows, group, tokens, experts in product(range(16, 160_000, 4400), groups, (1, 8, 16), (0, 8)):
        assert plan(architecture, (rows, 4096, *group), tokens, experts)


@pytest.mark.parametrize("card", [86], indirect=True)
def test_triton_needs_no_fp8_arithmetic(card):
    layout, tensors, _ = random_fp8(256, 512, 16, 128)
    tensors = {name: tensor.to("meta") for name, tensor in tensors.items()}
    for tokens in 64, 512:
        gpu.linear(absent.empty(tokens, 512, dtype=torch.bfloat16), layout, tensors, False)
    absent.assert_fits(card)
