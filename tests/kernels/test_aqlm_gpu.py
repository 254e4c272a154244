"""AQLM's GPU kernels against the dense matrices that the codes stand for."""

import re
import subprocess
from itertools import accumulate

import pytest
import torch

triton = pytest.importorskip("triton")

from engine.kernels import load_kernels, reference  # noqa: E402
from engine.kernels.gpu.launch import card_of  # noqa: E402
from engine.kernels.gpu.nvrtc import CudaKernel, architectures  # noqa: E402
from engine_aqlm import gpu  # noqa: E402
from engine_aqlm.gpu import lookup  # noqa: E402
from engine_aqlm.layout import Layout, Scheme  # noqa: E402
from tests.kernels import test_triton_compile as absent  # noqa: E402
from tests.kernels.batches import randn  # noqa: E402
from tests.kernels.packed import random_aqlm, stack_of  # noqa: E402
from tests.kernels.test_triton_experts import layout_of  # noqa: E402
from tests.kernels.test_triton_layers import assert_close  # noqa: E402

# Codebooks, bits of a code, and weights in a group.
PUBLISHED = [(1, 16, 8), (2, 8, 8), (1, 16, 16), (1, 8, 8), (8, 8, 32)]
on_card = pytest.mark.parametrize(
    "triton_kernels",
    [pytest.param(f"cuda-{t}", marks=pytest.mark.gpu) for t in ("float16", "bfloat16")],
    indirect=True,
)


def stored_type(kernels):
    return torch.float16 if kernels.dtype == torch.float32 else kernels.dtype


@pytest.fixture
def launched(monkeypatch):
    """The constants of each launch of the CUDA kernel."""
    seen, launch = [], CudaKernel.launch

    def record(kernel, constants, *arguments, **options):
        seen.append(constants)
        launch(kernel, constants, *arguments, **options)

    monkeypatch.setattr(CudaKernel, "launch", record)
    return seen


def check_linear(kernels, launched, weight, tokens):
    (layout, tensors, matrix), dtype = weight, kernels.dtype
    x = randn(tokens, layout.columns, seed=1, dtype=dtype)
    x[1::5] = torch.nan
    launched.clear()
    actual = kernels.call(gpu.linear, x, layout, tensors, True)
    # Triton rounds the weights to the activations' type.
    assert_close(actual, x.double() @ (matrix if launched else matrix.to(dtype)).double().T, dtype)


def check_experts(kernels, launched, stack, tokens, top_k, row_per_pair, has_slots):
    (layout, tensors, matrices), dtype = stack, kernels.dtype
    logits, slots = randn(tokens, len(matrices), seed=tokens), None
    if has_slots:
        slots = torch.arange(len(matrices), dtype=torch.int32).roll(1)
        slots[logits[0].argmax()] = -1
    routing = kernels.route(logits, top_k, True, layout_of(tokens, padding_rows=min(tokens - 1, 1)))
    x = randn(tokens * top_k if row_per_pair else tokens, layout.columns, seed=1, dtype=dtype)
    x.view(tokens, -1)[routing.experts[:, 0] < 0] = torch.nan
    launched.clear()
    actual = kernels.call(gpu.grouped_linear, x, layout, tensors, slots, routing, True)
    matrices = matrices if launched else matrices.to(dtype)
    assert_close(actual, reference.grouped_linear(x.double(), matrices, slots, routing, True), dtype)


@pytest.mark.parametrize("scheme", [*PUBLISHED, (1, 15, 8), (3, 5, 4), (2, 12, 16)], ids=str)
def test_any_scheme(triton_kernels, launched, scheme):
    weight = random_aqlm((5, 18, 1, 3), 11 * scheme[2], *scheme, stored_type(triton_kernels))
    for tokens in 1, 3:
        check_linear(triton_kernels, launched, weight, tokens)


@pytest.mark.parametrize("tokens", [1, 17, 65, 257])
def test_any_number_of_tokens(triton_kernels, launched, tokens):
    check_linear(
        triton_kernels, launched, random_aqlm((21, 14), 264, 2, 8, 8, stored_type(triton_kernels)), tokens
    )


@pytest.mark.parametrize(("tokens", "scheme"), [(1, (1, 16, 8)), (7, (2, 8, 8)), (40, (1, 9, 16))], ids=str)
def test_experts(triton_kernels, launched, tokens, scheme):
    stack = stack_of(random_aqlm, 4, (11, 10), 144, *scheme, stored_type(triton_kernels))
    check_experts(triton_kernels, launched, stack, tokens, 3, row_per_pair=tokens == 7, has_slots=tokens < 40)


@on_card
@pytest.mark.parametrize(
    "scheme", [(2, 8, 8), (1, 8, 8), (8, 8, 32), (4, 8, 8), (4, 6, 16), (1, 2, 16)], ids=str
)
def test_cuda_with_small_codebooks(triton_kernels, launched, scheme):
    weight = random_aqlm((1203, 5, 130), 4096 + 320, *scheme, triton_kernels.dtype)
    most = 128 if card_of(torch.device("cuda", 0)).is_large else 64
    for tokens in 1, 2, 8, 9, 35, most, most + 1:
        check_linear(triton_kernels, launched, weight, tokens)
        assert bool(launched) == (tokens <= most)


@on_card
@pytest.mark.parametrize("scheme", [(1, 16, 8), (1, 15, 8), (1, 16, 16), (1, 11, 32)], ids=str)
@pytest.mark.parametrize(("parts", "columns"), [((1203, 5, 830), 4096 + 320), ((37,), 192)], ids=str)
def test_cuda_with_a_large_codebook(triton_kernels, launched, scheme, parts, columns):
    weight = random_aqlm(parts, columns, *scheme, triton_kernels.dtype)
    for tokens in 1, 2, 8, 9, 16, 17:
        check_linear(triton_kernels, launched, weight, tokens)
        assert tokens == 1 or bool(launched) == (tokens <= 16)


@on_card
@pytest.mark.parametrize(("scheme", "slices"), [((8, 8, 32), 2), ((1, 14, 8), 4), ((1, 16, 8), 1)], ids=str)
def test_cuda_as_on_a_small_card(triton_kernels, launched, monkeypatch, scheme, slices):
    plan = lookup._plan
    monkeypatch.setattr(lookup, "_plan", lambda *arguments: plan(*arguments[:-1], False))
    check_linear(triton_kernels, launched, random_aqlm((4099,), 2048, *scheme, triton_kernels.dtype), 7)
    assert launched[0]["SLICES"] == slices


@on_card
@pytest.mark.parametrize(("scheme", "parts"), [((2, 8, 8), (37, 30)), ((1, 14, 8), (2051, 2050))], ids=str)
def test_cuda_with_experts(triton_kernels, launched, scheme, parts):
    stack = stack_of(random_aqlm, 8, parts, 2048, *scheme, triton_kernels.dtype)
    for tokens, row_per_pair, has_slots in (1, 0, 0), (2, 1, 1), (3, 0, 1), (4, 1, 0), (5, 0, 1):
        check_experts(triton_kernels, launched, stack, tokens, 2, row_per_pair, has_slots)
        assert bool(launched) == (tokens <= 4)


@on_card
def test_triton_stands_in_for_cuda(triton_kernels, launched, monkeypatch):
    monkeypatch.setattr(lookup, "can_compile", lambda device: False)
    check_linear(triton_kernels, launched, random_aqlm((37, 30), 512, 2, 8, 8, triton_kernels.dtype), 4)
    assert not launched


@pytest.mark.gpu
def test_activations_that_are_not_aligned():
    layout, tensors, matrix = random_aqlm((37,), 512, 2, 8, 8)
    x = randn(1 + 3 * 512).half().cuda()[1:].view(3, 512)
    actual = gpu.linear(x, layout, {name: each.cuda() for name, each in tensors.items()}, False)
    assert_close(actual.cpu(), x.cpu().double() @ matrix.half().double().T, torch.float16)


@pytest.mark.gpu
def test_a_graph_sees_weights_that_the_kernel_before_wrote():
    layout, stack, _ = stack_of(random_aqlm, 2, (2051, 2050), 4096)
    stack, x = {name: each.cuda() for name, each in stack.items()}, randn(3, 4096).half().cuda()
    weights = [{name: each[slot] for name, each in stack.items()} for slot in (0, 1)]
    expected = [gpu.linear(x, layout, tensors, False) for tensors in weights]
    place, graph, outputs = (
        {name: each[0].clone() for name, each in stack.items()},
        torch.cuda.CUDAGraph(),
        [],
    )
    with torch.cuda.graph(graph):
        for tensors in 4 * weights:
            for name, each in tensors.items():
                torch.mul(each, 1, out=place[name])
            outputs.append(gpu.linear(x, layout, place, False))
    graph.replay()
    assert all(map(torch.equal, outputs, 4 * expected))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 9])
def test_a_slot_past_four_gigabytes(tokens):
    layout, tensors, _ = random_aqlm((1024,), 4096, 2, 8, 8)
    stack = {name: each.new_empty((4100, *each.shape), device="cuda") for name, each in tensors.items()}
    for name, each in tensors.items():
        stack[name][0] = stack[name][-1] = each
    x, slots = randn(tokens, 4096).half().cuda(), torch.tensor([0, 4099], dtype=torch.int32, device="cuda")
    step = absent.TokenLayout(*[slots.new_zeros(tokens)] * 5)
    routing = load_kernels("triton").route(x[:, :2], 2, True, step)
    out = gpu.grouped_linear(x, layout, stack, slots, routing, False)
    assert out.any()
    assert torch.equal(out[0::2], out[1::2])


card = absent.card
CAPABILITIES = pytest.mark.parametrize("card", [80, 86, 90, 120], ids="sm_{}".format, indirect=True)


@pytest.fixture(autouse=True)
def _more_cards(monkeypatch):
    monkeypatch.setattr(absent, "SHARED_MEMORY", {80: 163 << 10, 120: 99 << 10} | absent.SHARED_MEMORY)


@pytest.fixture
def cuda_launches(card, monkeypatch):
    """The constants and dynamic shared memory of what would be launched on the absent card."""
    seen = []
    monkeypatch.setattr(lookup, "can_compile", lambda device: True)
    monkeypatch.setattr(
        CudaKernel, "launch", lambda _, constants, *a, shared_bytes: seen.append((constants, shared_bytes))
    )
    return seen


def run_on_absent_card(scheme, tokens, dtype=torch.bfloat16, experts=()):
    books, bits, group_size = scheme
    scheme = Scheme(num_codebooks=books, code_bits=bits, group_size=group_size)
    layout = Layout(scheme, tuple(accumulate((4096, 1024, 1024))), 4096)
    tensors = {
        "codes": absent.empty(
            *experts, 6144, layout.num_groups, books, dtype=torch.int16 if bits > 8 else torch.uint8
        ),
        "codebooks": absent.empty(*experts, 3, books, 2**bits, group_size, dtype=torch.bfloat16),
        "scales": absent.empty(*experts, 6144, dtype=torch.float32),
    }
    x = absent.empty(tokens, 4096, dtype=dtype)
    if not experts:
        return gpu.linear(x, layout, tensors, False)
    routing = load_kernels("triton").route(x[:, : experts[0]], 2, True, absent.empty_layout(tokens))
    return gpu.grouped_linear(x, layout, tensors, None, routing, False)


@CAPABILITIES
def test_the_triton_kernels_fit(card):
    run_on_absent_card((8, 8, 32), 512, experts=(8,))
    absent.assert_fits(card)


@CAPABILITIES
def test_the_cuda_kernel_fits(card, cuda_launches, tmp_path):
    if card.capability not in architectures():
        pytest.skip("needs cuda-bindings, and an NVRTC that knows this card")
    for scheme, tokens in ((2, 8, 8), 1), ((1, 16, 8), 8), ((1, 14, 8), 16), ((8, 8, 32), 16):
        run_on_absent_card(scheme, tokens)
    assert len(cuda_launches) == 4
    for constants, dynamic in cuda_launches:
        cubin = tmp_path / "kernel.cubin"
        cubin.write_bytes(lookup._KERNEL.compile(constants, card.capability, card.capability >= 90))
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
        stack, static = map(int, re.search(r"STACK:(\d+) SHARED:(\d+)", report).groups())
        assert static + dynamic <= absent.SHARED_MEMORY[card.capability], constants
        # A loop that was not unrolled would move the activations from registers to the stack.
        assert stack < 128, constants


@pytest.mark.parametrize("card", [90], indirect=True)
@pytest.mark.parametrize(
    ("scheme", "experts"), [((1, 16, 8), ()), ((2, 8, 8), ()), ((2, 8, 8), (12,))], ids=str
)
def test_the_next_power_of_two_reaches_the_same_variants(card, cuda_launches, scheme, experts):
    def variants(tokens):
        card.launched.clear(), cuda_launches.clear()
        run_on_absent_card(scheme, tokens, experts=experts)
        return {kernel.hash for kernel in card.launched}, list(cuda_launches)

    for power in range(2, 7):
        assert variants(2 ** (power - 1) + 1) == variants(2**power)
