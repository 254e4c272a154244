from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from engine.kernels import PagedCache, Rotation, cpu, reference
from tests.kernels.batches import ARRANGEMENTS, copy_to, make_layout, make_norms, split_heads
from tests.kernels.test_triton_layers import attend_in_shared_pages, check_shared_pages

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# (heads, KV heads, head size, block size)
SHAPES = [(9, 3, 64, 16), (4, 4, 22, 5), (7, 1, 136, 256), (2, 1, 2, 1)]
# (cached tokens, new tokens) of each sequence
BATCHES = {
    "first token": [(0, 1)],
    "one long context": [(1100, 1)],
    "a few drafts": [(254, 4)],
    "one prompt": [(0, 17)],
    "mixed": [(0, 150), (37, 1), (300, 70), (128, 3), (5, 16), (0, 1), (127, 2)],
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def make_step(runs, kv_heads, head_size, block_size, dtype, padding=0):
    """A cache in which each sequence's tokens are random and everything else is NaN, and the layout."""
    cached, new = np.array(runs, np.int32).T
    counts = -(-(cached + new) // block_size)
    starts = torch.tensor(counts.cumsum() - counts, dtype=torch.int32)
    blocks = torch.randperm(counts.sum() + 2, dtype=torch.int32)[:-2]
    keys, values = torch.full((2, len(blocks) + 2, kv_heads, block_size, head_size), torch.nan, dtype=dtype)
    for start, length in zip(starts, cached + new, strict=True):
        seen = torch.arange(length)
        for part in keys, values:
            rows = torch.randn(length, kv_heads, head_size).to(dtype)
            part[blocks[start + seen // block_size], :, seen % block_size] = rows
    return PagedCache(keys, values, blocks, starts), make_layout(runs, padding, min(padding, 1))


def make_frequencies(count, base=1e4):
    return base ** -torch.linspace(0, 1, count)


def check_rope(cache, layout, heads, norms, rotation, arrangement="plain"):
    _, kv_heads, _, head_size = cache.keys.shape
    qkv = torch.randn(len(layout.positions), (heads + 2 * kv_heads) * head_size)
    arguments, expected = (*split_heads(qkv, cache, arrangement), norms, rotation), copy_to("cpu", cache)
    q = cpu.rope_and_cache(*arguments, cache, layout)
    assert_close(q, reference.rope_and_cache(*arguments, expected, layout), atol=2e-6, rtol=1e-6)
    assert_close(cache.keys, expected.keys, equal_nan=True)
    exactly = {"atol": 0, "rtol": 0} if norms is None or norms.values is None else {}
    assert_close(cache.values, expected.values, **exactly, equal_nan=True)


def rotate(kernels, qkv, frequencies, cache, layout):
    return kernels.rope_and_cache(*split_heads(qkv, cache), None, Rotation(frequencies), cache, layout)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("rotary_share", [1, 0.5, 0])
@pytest.mark.parametrize(("arrangement", "num_norms"), ARRANGEMENTS)
def test_rope_and_cache(dtype, shape, rotary_share, arrangement, num_norms):
    heads, _, head_size, _ = shape
    rotation = Rotation(make_frequencies(int(head_size * rotary_share) // 2), 1.25)
    step = make_step(BATCHES["mixed"], *shape[1:], dtype, padding=3)
    check_rope(*step, heads, make_norms(head_size, num_norms), rotation, arrangement)


def test_long_frequencies_go_by_the_length_of_the_whole_sequence():
    cache, layout = make_step([(0, 30), (30, 1), (3, 9), (28, 1)], 2, 22, 5, torch.float32, padding=2)
    layout.sequence_lengths[2] = 31
    check_rope(cache, layout, 4, None, Rotation(make_frequencies(9), 1.25, make_frequencies(9, 50), 30))


def test_a_sequence_without_a_length_raises():
    cache, layout = make_step([(0, 1), (0, 1)], 1, 8, 16, torch.float32)
    layout = replace(layout, sequence_lengths=layout.sequence_lengths[:1])
    with pytest.raises(IndexError):
        rotate(cpu, torch.randn(2, 24), torch.ones(4), cache, layout)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_values_are_rounded_as_torch_rounds(dtype):
    exact = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(dtype).double()
    ties = ((exact[1:] + exact[:-1]) / 2).float()
    anything = torch.randint(-(1 << 31), 1 << 31, (1 << 16,), dtype=torch.int32).view(torch.float32)
    values = torch.cat([exact.float(), ties, anything, torch.tensor([65519.0, 65520.0, 3.4e38, -0.0])])
    cache, layout = make_step([(0, 1)], 1, len(values), 1, dtype)
    rotate(cpu, values.repeat(1, 3), torch.empty(0), cache, layout)
    assert_close(cache.values[cache.blocks[0]].flatten(), values.to(dtype), atol=0, rtol=0, equal_nan=True)


def check_attention(cache, layout, heads, window=None, soft_cap=None, spread=1):
    head_size = cache.keys.shape[3]
    q = spread * torch.randn(len(layout.positions), heads, head_size)
    arguments = cache, layout, head_size**-0.5, window, soft_cap
    expected = reference.attention(q if soft_cap else q.double(), *arguments).float()
    assert_close(cpu.attention(q, *arguments), expected, atol=3e-6 * spread, rtol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("batch", BATCHES)
def test_attention(dtype, shape, batch):
    check_attention(*make_step(BATCHES[batch], *shape[1:], dtype), shape[0])


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize(("window", "soft_cap"), [(1, None), (7, 2.0), (130, None), (None, 50.0)])
def test_attention_with_window_soft_cap_and_padding(batch, window, soft_cap):
    cache, layout = make_step(BATCHES[batch], 2, 40, 8, torch.bfloat16, padding=5)
    check_attention(cache, layout, 6, window, soft_cap)


def test_attention_with_scores_far_apart():
    check_attention(*make_step(BATCHES["mixed"], 2, 32, 16, torch.float32), 4, spread=60)


@pytest.mark.parametrize("new", [1, 40])
def test_blocks_before_the_window_are_not_read(new):
    cache, layout = make_step([(100, new)], 2, 32, 16, torch.float32)
    cache.blocks[: (100 - 20 + 1) // 16] = -1
    check_attention(cache, layout, 4, window=20)


@pytest.mark.parametrize("kernels", [cpu, reference], ids=["numba", "torch"])
@pytest.mark.parametrize("runs", [[(1100, 1)], [(500, 70)], [(700, 3), (2, 1), (327, 40), (206, 16)]])
@pytest.mark.parametrize("window", [1, 200])
def test_tables_may_lack_the_blocks_before_the_window(monkeypatch, kernels, runs, window):
    # Enough workers that a lone context is split among them.
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    whole, layout = make_step(runs, 2, 24, 8, torch.float32, padding=2)
    dropped = torch.tensor([max(0, first - window + 1) // 8 for first, _ in runs])
    tables = whole.blocks.tensor_split(whole.table_starts[1:].tolist())
    blocks = torch.cat([table[count:] for table, count in zip(tables, dropped, strict=True)])
    starts = whole.table_starts - dropped.cumsum(0).int()
    trimmed = replace(copy_to("cpu", whole), blocks=blocks, table_starts=starts)
    assert trimmed.table_starts.min() < 0

    qkv, results = torch.randn(len(layout.positions), 8 * 24), []
    for cache in whole, trimmed:
        q = rotate(kernels, qkv, make_frequencies(12), cache, layout)
        results.append((kernels.attention(q, cache, layout, 0.2, window, None), cache.keys, cache.values))
    assert results[0][0].isfinite().all()
    assert_close(*results, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("kernel_set", ["numba", "torch"])
def test_blocks_may_lie_apart(kernel_set):
    check_shared_pages(partial(attend_in_shared_pages, kernel_set), torch.float32)


@pytest.mark.parametrize("new", [1, 40])
@pytest.mark.parametrize("fault", ["block", "negative block", "short table", "late table", "sequence"])
def test_a_table_that_leads_outside_the_cache_raises(new, fault):
    cache, layout = make_step([(20, new)], 1, 8, 16, torch.float32)
    cache = {
        "block": replace(cache, blocks=cache.blocks + 100),
        "negative block": replace(cache, blocks=cache.blocks - 100),
        "short table": replace(cache, blocks=cache.blocks[:1]),
        "late table": replace(cache, table_starts=cache.table_starts - 2),
        "sequence": replace(cache, table_starts=cache.table_starts[:0]),
    }[fault]
    with pytest.raises(IndexError):
        rotate(cpu, torch.randn(new, 24), torch.ones(4), cache, layout)
    with pytest.raises(IndexError):
        cpu.attention(torch.randn(new, 1, 8), cache, layout, 1.0, None, None)


@pytest.mark.parametrize("new", [3, 40])
def test_a_tile_past_the_last_row_raises(new):
    cache, layout = make_step([(0, new)], 1, 8, 16, torch.float32)
    with pytest.raises(IndexError):
        cpu.attention(torch.randn(new - 1, 1, 8), cache, layout, 1.0, None, None)


@pytest.mark.parametrize("new", [1, 20])
def test_offsets_have_64_bits(new):
    small, layout = make_step([(0, new)], 1, 64, 32, torch.bfloat16)
    try:
        huge = torch.empty((1 << 20) + 2, 1, 32, 64, dtype=torch.bfloat16)  # only two blocks are touched
    except RuntimeError:
        pytest.skip("needs 4 GiB of address space")
    cache = replace(small, keys=huge[:-1], values=huge[1:], blocks=torch.tensor([1 << 20], dtype=torch.int32))
    qkv, results = torch.randn(new, 3 * 64), []
    for each in small, cache:
        q = rotate(cpu, qkv, torch.ones(32), each, layout)
        results.append(cpu.attention(q, each, layout, 0.1, None, None))
    assert torch.equal(*results)
    assert torch.equal(huge[-1, 0, :new], qkv[:, -64:].bfloat16())
