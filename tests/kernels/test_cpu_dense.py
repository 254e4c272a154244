import pytest
import torch
from torch.testing import assert_close

from engine.kernels import cpu, reference

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rows", [0, 1, 2, 3, 5, 16, 41, 203])
@pytest.mark.parametrize(("columns", "depth"), [(3, 0), (1, 1), (7, 5), (130, 67), (960, 576), (101, 2603)])
def test_linear_matches_float64(dtype, rows, columns, depth):
    x, weight = torch.randn(rows, depth), (torch.randn(columns, depth) / depth**0.5).to(dtype)
    expected = (x.double() @ weight.double().T).float()
    assert_close(cpu.linear(x, cpu.store_weight(weight), True), expected, atol=3e-6, rtol=1e-6)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("columns", "depth"), [(131, 576), (50, 2603)])
def test_an_exact_row_does_not_depend_on_its_batch(dtype, columns, depth):
    x, weight = torch.randn(300, depth), torch.randn(columns, depth).to(dtype)
    whole = cpu.linear(x, weight, True)
    for rows in slice(0, 1), slice(299, 300), slice(7, 9), slice(3, 19), slice(100, 171):
        assert torch.equal(cpu.linear(x[rows], weight, True), whole[rows])


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("depth", [1, 16])
def test_every_16_bit_weight_is_read_exactly(dtype, depth):
    weight = torch.zeros(1 << 16, depth, dtype=dtype)
    weight[:, 0] = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(dtype)
    out = cpu.linear(torch.ones(1, depth), weight, True)
    assert_close(out[0], weight[:, 0].float(), atol=0, rtol=0, equal_nan=True)


def test_only_inexact_batches_go_to_onednn(monkeypatch):
    monkeypatch.setattr(cpu.dense, "MULTIPLIES_BFLOAT16", True)
    x, weight = torch.randn(40, 64), (torch.randn(24, 64) / 8).bfloat16()
    rounded = (x.bfloat16().double() @ weight.double().T).float()
    assert_close(cpu.linear(x, weight, False), rounded, atol=1e-6, rtol=2**-8)
    assert_close(cpu.linear(x, weight, True), x @ weight.float().T)


@pytest.mark.parametrize("shape", [(0, 4), (3, 5), (1100, 1000)])
def test_a_stored_weight_is_a_contiguous_copy(shape):
    weight = torch.randn(shape).bfloat16().T
    for source in weight, weight.contiguous():
        stored = cpu.store_weight(source)
        assert stored.is_contiguous() and stored.dtype == source.dtype and torch.equal(stored, source)
        assert stored.data_ptr() != source.data_ptr() or not source.numel()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.uint8, torch.int32], ids=str)
@pytest.mark.parametrize("shape", [(), (5,), (3, 7), (700, 501)])
def test_a_stored_weight_joins_its_parts(dtype, shape):
    parts = [torch.randint(100, (length, *shape)).to(dtype) for length in (2, 1, 3)]
    assert_close(cpu.store_weight(*parts), torch.cat(parts), atol=0, rtol=0)


@pytest.mark.parametrize("shape", [(0, 8), (1, 1), (1, 576), (5, 37), (70, 4099)])
def test_norms(shape):
    x, residual, weight = 3 * torch.randn(shape), torch.randn(shape), torch.randn(shape[1])
    assert_close(cpu.rms_norm(x, weight, 1e-5), reference.rms_norm(x, weight, 1e-5), atol=1e-6, rtol=1e-6)
    out, total = cpu.add_rms_norm(x, residual, weight, 0.5)
    assert torch.equal(total, x + residual)
    assert_close(out, reference.rms_norm(total, weight, 0.5), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize("shape", [(1, 2), (1, 3072), (7, 74), (67, 1030)])
@pytest.mark.parametrize("spread", [1, 100])
def test_gated_activation(activation, shape, spread):
    gate_up = torch.randn(shape)
    gate_up[:, : shape[1] // 2] *= spread
    expected = reference.gated_activation(gate_up, activation)
    assert_close(cpu.gated_activation(gate_up, activation), expected, atol=1e-6, rtol=1e-6)


def test_an_activation_passes_nan_on():
    assert cpu.gated_activation(torch.tensor([[torch.nan, 1.0]]), "silu").isnan().all()
