"""Kernels that write and read keys and values in FP8, against torch's own conversions."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from engine.kernels import Rotation, cpu, reference
from tests.kernels.batches import Heads, copy_to, make_cache, make_layout, make_norms, randn, split_heads
from tests.kernels.test_triton_layers import MIXED_RUNS, TOLERANCE, rotate

pytestmark = pytest.mark.parametrize("fp8", [torch.float8_e4m3fn, torch.float8_e5m2], ids=["e4m3", "e5m2"])

ONE_TOKEN = [(0, 1)]


def make_fp8_cache(runs, heads, block_size, fp8, window=None):
    cache, _ = make_cache(runs, heads, block_size, window=window)
    return replace(cache, keys=cache.keys.to(fp8), values=cache.values.to(fp8))


def every_value(fp8):
    return torch.arange(256, dtype=torch.uint8).view(fp8).float()


def assert_same(actual, expected):
    assert_close(actual.float(), expected.float(), rtol=0, atol=0, equal_nan=True)


def check_rounding(rope_and_cache, fp8):
    exact, largest = every_value(fp8), torch.finfo(fp8).max
    ties = (exact[1:] + exact[:-1]) / 2
    near_ties = [ties.nextafter(torch.tensor(side)) for side in (-torch.inf, torch.inf)]
    extremes = torch.tensor([1.1 * largest, -3e38, torch.inf, -torch.inf, torch.nan, 1e-30, -1e-30])
    x = torch.cat([exact, ties, *near_ties, extremes]).view(1, 4, -1)
    cache = make_fp8_cache(ONE_TOKEN, Heads(4, 4, x.shape[2]), 1, fp8)
    rope_and_cache(x, x, -x, None, Rotation(torch.empty(0)), cache, make_layout(ONE_TOKEN))
    for pool, given in (cache.keys, x[0]), (cache.values, -x[0]):
        written, expected = pool[cache.blocks[0], :, 0], given.clamp(-largest, largest).to(fp8)
        assert_same(written, expected)
        assert torch.equal(*(each.view(torch.uint8)[~given.isnan()] for each in (written, expected)))


@pytest.mark.parametrize("kernels", [cpu, reference], ids=["numba", "torch"])
def test_rounding(kernels, fp8):
    check_rounding(kernels.rope_and_cache, fp8)


def test_rounding_in_triton(triton_sampler, fp8):
    check_rounding(triton_sampler.rope_and_cache, fp8)


def check_every_code_is_read(attention, dtype, fp8):
    """With one key, attention gives its value."""
    cache = make_fp8_cache(ONE_TOKEN, Heads(2, 2, 128), 1, fp8)
    cache.values[cache.blocks[0], :, 0] = every_value(fp8).to(fp8).view(2, 128)
    out = attention(randn(1, 2, 128, dtype=dtype), cache, make_layout(ONE_TOKEN), 0.1, None, None)
    assert_same(out[0], every_value(fp8))


def test_every_code_is_read_on_a_cpu(fp8):
    check_every_code_is_read(cpu.attention, torch.float32, fp8)


def test_every_code_is_read_in_triton(triton_kernels, fp8):
    check_every_code_is_read(triton_kernels.attention, triton_kernels.dtype, fp8)


def check_rope(run, dtype, fp8):
    heads, runs = Heads(6, 2, 80), [(0, 3), (14, 5), (40, 1)]
    layout, cache = make_layout(runs, padding_rows=2), make_fp8_cache(runs, heads, 5, fp8)
    qkv, rotation = randn(11, 10 * 80, seed=9, dtype=dtype), Rotation(1e4 ** -torch.linspace(0, 1, 10))
    wide, norms = copy_to("cpu", cache), make_norms(80, 3)
    wide = replace(wide, keys=wide.keys.float(), values=wide.values.float())
    expected = reference.rope_and_cache(*split_heads(qkv, wide), norms, rotation, wide, layout)
    q = run(qkv, "plain", norms, rotation, cache, layout)
    assert_close(q, expected, rtol=TOLERANCE[dtype], atol=TOLERANCE[dtype])
    assert_same(cache.keys, wide.keys.to(fp8))
    assert_same(cache.values, wide.values.to(fp8))


def test_rope_on_a_cpu(fp8):
    check_rope(lambda *arguments: rotate("numba", *arguments), torch.float32, fp8)


def test_rope_in_triton(triton_16_bit, fp8):
    check_rope(lambda *arguments: triton_16_bit.call(rotate, "triton", *arguments), triton_16_bit.dtype, fp8)


def check_attention(attention, dtype, fp8, runs, heads, block_size, window=None, soft_cap=None):
    layout = make_layout(runs, padding_rows=5, padding_tiles=1)
    cache = make_fp8_cache(runs, heads, block_size, fp8, window)
    wide = replace(cache, keys=cache.keys.float(), values=cache.values.float())
    q = 2 * randn(len(layout.positions), heads.queries, heads.size, dtype=dtype)
    arguments = layout, heads.size**-0.5, window, soft_cap
    actual, expected = attention(q, cache, *arguments), reference.attention(q.float(), wide, *arguments)
    assert actual.dtype == dtype
    assert_close(actual.float(), expected, rtol=TOLERANCE[dtype], atol=TOLERANCE[dtype])


@pytest.mark.parametrize("kernels", [cpu, reference], ids=["numba", "torch"])
@pytest.mark.parametrize("case", [(Heads(9, 3, 64), 16), (Heads(5, 1, 22), 7, 37, 3.0)], ids=str)
def test_attention(kernels, case, fp8):
    # Long tiles take seconds to compile, and treat both types alike.
    runs = MIXED_RUNS if fp8 == torch.float8_e4m3fn else [(150, 1), (61, 3), (30, 6)]
    check_attention(kernels.attention, torch.float32, fp8, runs, *case)


def test_attention_in_triton(triton_16_bit, fp8):
    runs = [(0, 18), (150, 1), (61, 3)]
    check_attention(triton_16_bit.attention, triton_16_bit.dtype, fp8, runs, Heads(3, 1, 24), 7, 137, 3.0)


@pytest.mark.parametrize(
    "heads", [Heads(9, 3, 64), Heads(8, 2, 128), Heads(12, 2, 256), Heads(16, 1, 512)], ids=str
)
def test_the_heads_of_real_models_on_a_card(triton_on_card, heads, fp8):
    for runs in MIXED_RUNS, [(3000, 1)], [(2040, 20)]:
        check_attention(triton_on_card.attention, triton_on_card.dtype, fp8, runs, heads, 16)


@pytest.mark.gpu
def test_plain_torch_on_a_card(fp8):
    def on_card(operation):
        def run(*arguments):
            moved = [copy_to("cuda", each) for each in arguments]
            result = operation(*moved).cpu()
            for given, used in zip(arguments, moved, strict=True):
                if hasattr(given, "table_starts"):
                    given.keys.copy_(used.keys), given.values.copy_(used.values)
            return result

        return run

    check_rounding(on_card(reference.rope_and_cache), fp8)
    check_attention(on_card(reference.attention), torch.float32, fp8, MIXED_RUNS, Heads(9, 3, 64), 16)
