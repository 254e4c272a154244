"""The kernels for bitsandbytes' 4-bit types, against matrices made from their codes in plain order."""

from itertools import product

import pytest
import torch

pytest.importorskip("triton")

from engine.kernels import load_kernels, reference
from engine.kernels.gpu import launch, nvrtc, ring_matmul
from engine_bitsandbytes import cpu, gpu
from engine_bitsandbytes.gpu import matmul
from engine_bitsandbytes.layout import Layout
from engine_bitsandbytes.reference import arrange
from engine_bitsandbytes.tables import TABLES
from tests.kernels import test_triton_compile as absent
from tests.kernels.batches import copy_to, make_layout, randn
from tests.kernels.packed import stack_of
from tests.kernels.test_gguf_gpu import assert_close, without_cuda  # noqa: F401
from tests.kernels.test_triton_integers import activations
from tests.kernels.test_triton_integers_compile import CARDS
from tests.kernels.test_triton_on_card import on_card, require_memory, route_at_random

card = absent.card


def random_weight(quant_type, rows, columns, span, seed=0, device="cpu"):
    generator = torch.Generator(device).manual_seed(seed)
    codes = torch.randint(16, (rows, columns), generator=generator, device=device)
    scales = (torch.rand(rows, columns // span, generator=generator, device=device) + 0.5) / columns**0.5
    matrix = torch.tensor(TABLES[quant_type], device=device)[codes] * scales.repeat_interleave(span, 1)
    tensors = {"codes": arrange((codes[:, ::2] << 4 | codes[:, 1::2]).byte()), "scales": scales}
    return Layout(quant_type, rows, columns, span), tensors, matrix


@pytest.mark.parametrize("case", [("nf4", 37, 2240, 64), ("fp4", 75, 1088, 32)], ids=str)
def test_the_cpu_decodes_exactly(case):
    layout, tensors, matrix = random_weight(*case)
    assert cpu.lookup(torch.arange(layout.rows), layout, tensors, torch.float32).equal(matrix)


@pytest.mark.parametrize("case", [("nf4", 37, 2240, 64), ("fp4", 75, 1088, 32)], ids=str)
def test_rounded_products_are_within_a_hundredth(case):
    layout, tensors, matrix = random_weight(*case)
    for tokens in 1, 2, 19:
        x = randn(tokens, layout.columns)
        expected = x @ matrix.T
        assert (cpu.linear(x, layout, tensors, False) - expected).norm() < 0.01 * expected.norm()


@pytest.mark.usefixtures("without_cuda")
@pytest.mark.parametrize(
    ("case", "tokens"),
    [(("nf4", 21, 192, 64), 5), (("fp4", 5, 96, 32), 1), (("nf4", 5, 32, 32), 129)],
    ids=str,
)
def test_triton_multiplies(triton_16_bit, case, tokens):
    layout, tensors, matrix = random_weight(*case)
    x = activations(tokens, layout.columns, triton_16_bit.dtype)
    result = triton_16_bit.call(gpu.linear, x, layout, tensors, False)
    assert_close(result, x.double() @ matrix.double().T, x.dtype)


def test_lookup_rounds_once(triton_kernels):
    layout, tensors, matrix = random_weight("nf4", 7, 1088, 64)
    token_ids, dtype = torch.tensor([6, 0, 3]), triton_kernels.dtype
    assert triton_kernels.call(gpu.lookup, token_ids, layout, tensors, dtype).equal(
        matrix[token_ids].to(dtype)
    )


@pytest.mark.parametrize("card", [86], indirect=True)
def test_the_triton_kernels_fit(card):
    layout, tensors, _ = random_weight("nf4", 64, 1024, 64)
    gpu.linear(absent.empty(20, 1024, dtype=torch.bfloat16), layout, copy_all("meta", tensors), False)
    absent.assert_fits(card)


def copy_all(device, tensors):
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def plan(architecture, layout, tokens, experts=0):
    packing = matmul.packing_of(
        layout, torch.bfloat16, matmul.has_pair_table(CARDS[architecture], layout, experts > 0)
    )
    return ring_matmul.plan(CARDS[architecture], packing, torch.bfloat16, tokens, experts)


@pytest.mark.parametrize(("architecture", "span", "batch"), [(90, 64, (64, 0)), (86, 32, (8, 60))])
def test_cuda_compiles(architecture, span, batch):
    """The source asserts that its stages fit in the shared memory that was planned."""
    if architecture not in nvrtc.architectures():
        pytest.skip(f"needs an NVRTC that knows sm_{architecture}")
    constants = plan(architecture, Layout("nf4", 6150, 2880, span), *batch).constants
    assert b"table_matmul" in matmul.KERNEL.compile(constants, architecture, architecture == 90)


@pytest.mark.parametrize("architecture", CARDS)
def test_every_plan_fits(architecture):
    batches = [1, 8, 16, *([32, 64, 128, 1024] if architecture == 90 else [])]
    for rows, (columns, span), tokens, experts in product(
        range(4, 160_000, 10_100), ((736, 32), (4352, 64)), batches, (0, 8)
    ):
        block, constants = plan(architecture, Layout("nf4", rows, columns, span), tokens, experts)
        assert constants["SHARED_BYTES"] <= (227 if architecture == 90 else 99) << 10
        assert block.threads <= 1024


def check_on_card(case, dtype, batches):
    layout, tensors, matrix = random_weight(*case, device="cuda")
    for tokens in batches:
        x = on_card(tokens, layout.columns, dtype=dtype)
        actual = gpu.linear(x, layout, tensors, False)
        assert_close(actual, x.double() @ matrix.double().T, dtype)
        assert all(torch.equal(gpu.linear(x, layout, tensors, False), actual) for _ in range(5))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        (("nf4", 4100, 5376, 64), torch.float16),
        (("nf4", 28_700, 1728, 64), torch.bfloat16),
        (("fp4", 10_001, 2144, 32), torch.bfloat16),
        (("nf4", 1, 32, 32), torch.float16),
    ],
    ids=str,
)
def test_matrices_of_any_size_and_every_kind_of_batch(case, dtype):
    check_on_card(case, dtype, (1, 7, 16, 30, 64, 128, 600, 1025))


@pytest.mark.gpu
@pytest.mark.parametrize("case", [("nf4", 1004, 4352, 64), ("fp4", 11_004, 608, 32)], ids=str)
def test_the_blocks_of_a_small_card(monkeypatch, case):
    small = launch.Card(multiprocessors=46, is_large=False, overlaps_launches=False)
    for module in ring_matmul, matmul:
        monkeypatch.setattr(module, "card_of", lambda device: small)
    check_on_card(case, torch.bfloat16, (1, 7, 16, 40))


@pytest.mark.gpu
@pytest.mark.parametrize(("has_cuda", "columns"), [(True, 2240), (True, 704), (False, 704)])
@pytest.mark.parametrize("tokens", [1, 12, 64, 200, 1500])
def test_experts_that_fill_the_card(monkeypatch, tokens, has_cuda, columns):
    monkeypatch.setattr(ring_matmul, "can_compile", lambda device: has_cuda)
    layout, tensors, matrices = stack_of(random_weight, 16, "nf4", 1003, columns, 64, device="cuda")
    x, logits = on_card(tokens, columns, dtype=torch.float16), on_card(tokens, 16)
    # This expert gets several times the pairs that the others do.
    logits[:, 5] += 10
    routing = load_kernels("triton").route(logits, 3, True, copy_to("cuda", make_layout([(0, tokens)])))
    expected = reference.grouped_linear(x.double(), matrices.double(), None, routing, True)
    assert_close(gpu.grouped_linear(x, layout, tensors, None, routing, False), expected, x.dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "dtype"), [(1, torch.half), (8, torch.float32)], ids=str)
def test_experts_far_into_a_stack_equal_those_at_its_start(tokens, dtype):
    require_memory(12)
    layout, near, _ = stack_of(random_weight, 4, "nf4", 511, 768, 64, device="cuda")
    skipped = 2**31 // near["codes"][0].numel() + 1
    far = {name: tensor.new_empty(skipped + 4, *tensor.shape[1:]) for name, tensor in near.items()}
    for name, tensor in near.items():
        far[name][skipped:] = tensor
    x, routing = on_card(tokens, 768, dtype=dtype), route_at_random(load_kernels("triton"), tokens, 4, 2)
    slots = torch.arange(skipped, skipped + 4, dtype=torch.int32, device="cuda")
    expected = gpu.grouped_linear(x, layout, near, None, routing, False)
    assert torch.equal(gpu.grouped_linear(x, layout, far, slots, routing, False), expected)
