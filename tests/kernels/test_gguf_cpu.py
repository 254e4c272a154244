from functools import cache

import pytest
import torch
from gguf import GGMLQuantizationType, quants
from numba.core import event
from torch.nn import functional
from torch.testing import assert_close

from engine.kernels.cpu.recording import Recording
from engine_gguf.bit_planes import gather
from engine_gguf.scaled import cpu, reference
from engine_gguf.scaled.layout import SCHEMES, Layout
from engine_gguf.scaled.repack import repack
from tests.kernels.batches import randn
from tests.kernels.packed import random_scaled, stack_of
from tests.kernels.test_cpu_experts import make_logits, route_in_both
from tests.kernels.test_cpu_integers import (
    EXACTNESS,
    all_fenced,
    assert_is_product,
    assert_replay_follows,
    by_pair,
    fenced,
    threads,
)

EVERY_TYPE = pytest.mark.parametrize("name", SCHEMES)
MAIN_TYPES = pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "Q8_0"])
# Each shape of tile, alone and after the others, and more than one block.
TOKENS = 0, 1, 2, 3, 4, 5, 6, 7, 17, 150


def widths(name):
    """From one block to several chunks, in whole units and not."""
    if SCHEMES[name].block == 256:
        return 256, 768, 2304
    return (64, 576, 2112) if name == "NVFP4" else (32, 64, 96, 576, 1056, 2112)


@cache
def make_identity(span, columns):
    codes = torch.eye(columns, dtype=torch.uint8).unflatten(1, (-1, 32 if span == 32 else 256))
    one, zero = torch.tensor([[1.0], [0.0]]).half().view(torch.uint8).expand(*codes.shape[:2], 2, 2).unbind(2)
    if span == 32:
        name, fields = "Q4_1", [one, zero, gather(codes, 4, 16)]
    else:
        name, fields = "Q2_K", [codes.new_ones(*codes.shape[:2], 16), gather(codes, 2, 32), one, zero]
    return Layout(SCHEMES[name], columns, columns), repack(name, torch.cat(fields, 2).flatten(1))


def rounded_by_span(x, span):
    """What the kernels make of `x`, read back through an identity matrix with the same span."""
    padded = functional.pad(x, (0, -x.shape[1] % 256))
    return cpu.linear(padded, *make_identity(min(span, 32), padded.shape[1]), False)[:, : x.shape[1]]


def as_rounded(x, layout):
    return x if layout.columns % 64 else rounded_by_span(x, layout.scheme.span)


def check_linear(layout, tensors, matrix, exact):
    x, tensors = randn(max(TOKENS), layout.columns), all_fenced(tensors)
    seen = x if exact else as_rounded(x, layout)
    for tokens in TOKENS:
        assert_is_product(cpu.linear(fenced(x[:tokens]), layout, tensors, exact), seen[:tokens], matrix)


@EVERY_TYPE
@EXACTNESS
@pytest.mark.parametrize("rows", [1, 7, 16, 43])
def test_linear_matches_float64(name, exact, rows):
    for columns in widths(name):
        check_linear(*random_scaled(name, rows, columns), exact)


@EXACTNESS
@pytest.mark.parametrize("count", [1, 2, 7])
def test_any_number_of_threads_will_do(exact, count):
    with threads(count):
        check_linear(*random_scaled("Q4_K", 1103, 512), exact)


def test_the_scales_of_very_long_rows_fit_the_scratch():
    layout, tensors, matrix = random_scaled("Q6_K", 70, 1 << 17)
    x = randn(5, layout.columns).sign()
    with threads(2):
        assert_close(cpu.linear(x, layout, tensors, False), x @ matrix.T, atol=2e-4, rtol=0)


@EVERY_TYPE
@pytest.mark.parametrize("id_dtype", [torch.int32, torch.int64], ids=str)
def test_lookup_gives_the_oracles_bits(name, id_dtype):
    for columns in widths(name):
        layout, tensors, matrix = random_scaled(name, 9, columns)
        for ids in [], [8], [3, 0, 8, 3] * 20:
            ids = fenced(torch.tensor(ids, dtype=id_dtype))
            assert torch.equal(cpu.lookup(ids, layout, all_fenced(tensors), torch.float32), matrix[ids])


@pytest.mark.filterwarnings("ignore:overflow encountered")
@pytest.mark.parametrize(("name", "scale_bytes", "code_bytes"), [("MXFP4", 1, 16), ("NVFP4", 4, 32)])
def test_every_8_bit_scale_is_read_as_the_oracle_reads_it(name, scale_bytes, code_bytes):
    scales = torch.arange(256, dtype=torch.uint8)[:, None].expand(-1, scale_bytes)
    stored = torch.cat([scales, torch.full((256, code_bytes), 0xF1, dtype=torch.uint8)], 1)
    matrix = torch.from_numpy(quants.dequantize(stored.numpy(), GGMLQuantizationType[name]))
    layout = Layout(SCHEMES[name], *matrix.shape)
    assert torch.equal(cpu.lookup(torch.arange(256), layout, repack(name, stored), torch.float32), matrix)


@pytest.mark.parametrize("token", [-1, 9, 1 << 32])
def test_a_token_outside_the_embedding_raises(token):
    layout, tensors, _ = random_scaled("Q8_0", 9, 32)
    with pytest.raises(IndexError, match="a token"):
        cpu.lookup(torch.tensor([0, token]), layout, all_fenced(tensors), torch.float32)


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K"])
@pytest.mark.parametrize("magnitude", [1e-20, 1, 1e20])
def test_rounding_errs_by_half_a_step_of_its_span(name, magnitude):
    layout = Layout(SCHEMES[name], 1, 512)
    x = magnitude * randn(20, 512) * (3 * randn(20, 512, seed=1)).exp()
    by_span = x.abs().view(20, -1, layout.scheme.span)
    peaks = by_span.amax(2, keepdim=True).expand_as(by_span).flatten(1)
    grain = x.abs().amax(1, keepdim=True) / 32766
    errors = (as_rounded(x, layout) - x).abs()
    assert (errors <= (peaks + 1.5 * grain) / 254 + 2**-14 * peaks).all()
    assert (errors > peaks / 300).any()


@EVERY_TYPE
@pytest.mark.parametrize("byte", [0x00, 0x77, 0x7F, 0x80, 0xFF])
def test_the_largest_products_do_not_saturate(name, byte):
    layout, tensors, _ = random_scaled(name, 3, 256)
    for key in {"codes", "high_codes"} & set(tensors):
        tensors[key].view(torch.uint8).fill_(byte)
    x, matrix = torch.tensor([[1.0], [-1.0]]).repeat(3, 256), reference.dequantize(layout, tensors)
    for tokens in slice(0, 1), slice(1, 2), slice(2), slice(6):
        out = cpu.linear(x[tokens], layout, tensors, False)
        assert_close(out, x[tokens] @ matrix.T, atol=1e-5, rtol=1.5 / 32766)


@MAIN_TYPES
@EXACTNESS
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("tokens", [2, 7])
def test_a_value_that_is_not_finite_spoils_its_token_alone(name, exact, value, tokens):
    layout, tensors, _ = random_scaled(name, 21, 256)
    x = randn(tokens, 256)
    clean = cpu.linear(x, layout, tensors, exact)
    x[-1, 77] = value
    out = cpu.linear(x, layout, tensors, exact)
    assert not out[-1].isfinite().any() and torch.equal(out[:-1], clean[:-1])
    assert not cpu.linear(torch.zeros_like(x), layout, tensors, exact).any()


@pytest.mark.parametrize(("name", "columns"), [("Q5_0", 96), ("Q4_K", 2304)])
def test_an_exact_token_does_not_depend_on_its_batch(name, columns):
    layout, tensors, _ = random_scaled(name, 131, columns)
    x = randn(200, columns)
    whole = cpu.linear(x, layout, tensors, True)
    for tokens in slice(0, 1), slice(199, 200), slice(7, 9), slice(3, 19), slice(100, 171):
        assert torch.equal(cpu.linear(x[tokens], layout, tensors, True), whole[tokens])


@MAIN_TYPES
@EXACTNESS
@pytest.mark.parametrize(("tokens", "padding", "skew"), [(1, 0, 0), (23, 2, 1), (203, 0, 99)])
@pytest.mark.parametrize(("rows", "columns", "count"), [(3, 256, 1), (603, 256, 3), (30, 2304, 2)])
@pytest.mark.parametrize("slots", [None, [2, -1, 0, 4, 2]])
def test_grouped_linear_matches_float64(name, exact, tokens, padding, skew, rows, columns, count, slots):
    layout, tensors, matrices = stack_of(random_scaled, 5, name, rows, columns)
    routing, _ = route_in_both(make_logits(tokens, 5, skew), 2, padding=padding)
    tensors, slots = all_fenced(tensors), slots and fenced(torch.tensor(slots).int())
    wide = tensors | {"matrix": matrices.double()}
    for x in randn(tokens, columns), randn(2 * tokens, columns):
        seen = (x if exact else as_rounded(x, layout)).double()
        expected = by_pair(seen, routing, slots, wide, rows, lambda x, own: (x @ own["matrix"].T).float())
        with threads(count):
            out = cpu.grouped_linear(fenced(x), layout, tensors, slots, routing, exact)
        assert_close(out, expected, atol=3e-6, rtol=1e-6)


@EXACTNESS
@pytest.mark.parametrize("key", ["x", "codes", "high_codes", "scales", "factors"])
def test_a_tensor_that_does_not_fit_the_layout_raises(exact, key):
    layout, tensors, _ = random_scaled("Q6_K", 4, 512)
    tensors["x"] = randn(2, 512)
    tensors[key] = tensors[key].chunk(2, -1)[0].contiguous()
    with pytest.raises(ValueError, match="shape"):
        cpu.linear(tensors["x"], layout, tensors, exact)


def test_a_part_of_a_block_raises():
    layout, tensors, _ = random_scaled("Q4_K", 4, 256)
    with pytest.raises(ValueError, match="whole blocks"):
        cpu.linear(randn(1, 288), Layout(layout.scheme, 4, 288), tensors, True)


@EXACTNESS
@pytest.mark.parametrize("tokens", [1, 9])
def test_a_replay_follows_new_inputs_routing_and_slots(exact, tokens):
    plain, experts = random_scaled("IQ4_NL", 256, 128)[:2], stack_of(random_scaled, 5, "Q4_K", 33, 256)[:2]
    assert_replay_follows(tokens, cpu.linear, plain, cpu.grouped_linear, experts, exact)


def test_a_replay_follows_new_tokens():
    (layout, tensors, matrix), ids = random_scaled("Q6_K", 9, 256), torch.tensor([0, 0])
    recording = Recording(lambda: cpu.lookup(ids, layout, tensors, torch.float32))
    ids.copy_(torch.tensor([8, 5]))
    recording.replay()
    assert torch.equal(recording.output, matrix[ids])


@pytest.mark.parametrize(("exact", "names"), [(True, list(SCHEMES)), (False, ["Q4_0", "Q4_1", "Q4_K"])])
def test_one_compilation_serves_like_types_and_every_batch(exact, names):
    cpu.linear(randn(1, 64), *random_scaled("Q4_0", 3, 64)[:2], exact)
    with event.install_recorder("numba:compiler_lock") as compilations:
        for name in names:
            cpu.linear(randn(50, 256), *random_scaled(name, 40, 256)[:2], exact)
    assert not compilations.buffer
