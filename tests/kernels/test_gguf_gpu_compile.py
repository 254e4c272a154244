"""Compiles, without a GPU, what GGUF's scaled types would launch on each kind of card."""

import subprocess
from itertools import cycle, product

import pytest
import torch

triton = pytest.importorskip("triton")

from engine.kernels import load_kernels  # noqa: E402
from engine.kernels.gpu import nvrtc, ring_matmul  # noqa: E402
from engine_gguf.scaled import gpu  # noqa: E402
from engine_gguf.scaled.gpu.matmul import KERNEL, packing_of  # noqa: E402
from engine_gguf.scaled.layout import SCHEMES, Layout  # noqa: E402
from tests.kernels import test_triton_compile as absent  # noqa: E402
from tests.kernels.packed import random_scaled  # noqa: E402
from tests.kernels.test_triton_integers_compile import CARDS  # noqa: E402

card = absent.card


def plan(architecture, type_name, rows, columns, tokens, experts=0):
    packing = packing_of(Layout(SCHEMES[type_name], rows, columns))
    return ring_matmul.plan(CARDS[architecture], packing, torch.bfloat16, tokens, experts)


def compile_for(architecture, *case):
    """The source asserts that its stages fit in the shared memory that was planned."""
    if architecture not in nvrtc.architectures():
        pytest.skip(f"needs an NVRTC that knows sm_{architecture}")
    overlaps = CARDS[architecture].overlaps_launches
    return KERNEL.compile(plan(architecture, *case).constants, architecture, overlaps)


@pytest.mark.parametrize(
    ("type_name", "architecture", "batch"),
    list(zip(SCHEMES, cycle(CARDS), cycle([(1, 0), (16, 0), (8, 60)]))),
)
def test_cuda_compiles(type_name, architecture, batch):
    assert b"scaled_matmul" in compile_for(architecture, type_name, 6150, 2816, *batch)


@pytest.mark.parametrize("case", [("Q4_K", 28_672, 4096, 64), ("Q6_K", 4096, 14_336, 1024, 8)], ids=str)
def test_products_stay_in_flight_while_warpgroups_decode(case, tmp_path):
    """The assembler would wait for each product if it ran short of registers."""
    cubin = tmp_path / "kernel.cubin"
    cubin.write_bytes(compile_for(90, *case))
    assembly = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", cubin], text=True)
    assert "WARPGROUP.DEPBAR.LE gsb0, 0x1" in assembly


@pytest.mark.parametrize("architecture", CARDS)
def test_every_plan_fits(architecture):
    batches = [1, 8, 16, *([32, 64, 128, 1024] if architecture == 90 else [])]
    shapes = [(rows, columns) for rows in range(4, 160_000, 5100) for columns in (768, 4352)]
    for type_name, shape, tokens, experts in product(
        ("Q2_K", "Q5_1", "Q6_K", "Q8_0"), shapes, batches, (0, 8)
    ):
        block, constants = plan(architecture, type_name, *shape, tokens, experts)
        assert constants["SHARED_BYTES"] <= (227 if architecture == 90 else 99) << 10
        assert block.threads <= 1024


@pytest.mark.parametrize("card", [86], indirect=True)
@pytest.mark.parametrize("type_name", ["Q5_K", "IQ4_XS"])
def test_the_triton_kernels_fit(card, type_name):
    layout, tensors, _ = random_scaled(type_name, 64, 1024)
    stack = {name: tensor.to("meta")[None] for name, tensor in tensors.items()}
    x = absent.empty(512, 1024, dtype=torch.bfloat16)
    routing = load_kernels("triton").route(x[:, :4], 2, True, absent.empty_layout(512))
    gpu.grouped_linear(x, layout, stack, None, routing, False)
    absent.assert_fits(card)
