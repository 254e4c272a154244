"""Seeded steps over a paged cache in which every row that a kernel must not read holds NaN."""

from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass, replace

import numpy as np
import torch

from engine.kernels import HeadNorms, PagedCache, TokenLayout, load_kernels
from engine.kernels.layout import TILE_FIELDS, cut_tiles

# Each with the number of norms that it comes with.
ARRANGEMENTS = [("plain", 0), ("gated", 2), ("values from keys", 3), ("queries alone", 1)]


@dataclass(frozen=True)
class Heads:
    queries: int
    kv: int
    size: int

    def __str__(self):
        return f"{self.queries}on{self.kv}x{self.size}"


def randn(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def split_heads(qkv, cache, arrangement="plain"):
    """Views of q, k and v in rows that hold all three, as one of the `ARRANGEMENTS` would take them."""
    _, kv_heads, _, head_size = cache.keys.shape
    q, k, v = qkv.view(len(qkv), -1, head_size).tensor_split([-2 * kv_heads, -kv_heads], 1)
    return {
        "plain": (q, k, v),
        "gated": (q[:, ::2], k, v),
        "values from keys": (q, k, k),
        "queries alone": (q, None, None),
    }[arrangement]


def make_norms(head_size, count):
    """For the first `count` of q, k and v."""
    weights = [*randn(count, head_size, seed=3), None, None]
    return HeadNorms(*weights[:3], eps=0.1) if count else None


def make_gating(dtype=torch.float32):
    """For each of 3 tokens and 15 heads: a value, a gate and a base."""
    operands = 2 * randn(3, 15, 3, 74, dtype=dtype)
    operands[:2, 0, 1, 0] = torch.tensor([-1000, 1000])
    return operands


def apply_gates(kernel_set, operands, by_head):
    """As gated attention does, or else as a shared expert does."""
    kernels, (x, gates, base) = load_kernels(kernel_set), operands.unbind(2)
    if by_head:
        return kernels.sigmoid_gate(x.flatten(1), gates, None)
    return kernels.sigmoid_gate(x.flatten(1), gates[:, 0, :1], base.flatten(1))


def make_layout(runs, padding_rows=0, padding_tiles=0):
    """`runs` holds the first position and the number of new tokens of each sequence."""
    firsts, lengths = np.array(runs, np.int32).T
    positions = np.concatenate([np.arange(first, first + n) for first, n in runs] + [[0] * padding_rows])
    sequences = np.concatenate([np.arange(len(runs)).repeat(lengths), [-1] * padding_rows])
    empty = np.zeros((padding_tiles, TILE_FIELDS))
    tiles = [np.concatenate([part, empty]) for part in cut_tiles(firsts, lengths, padding_rows)]
    parts = positions, sequences, *tiles, firsts + lengths
    return TokenLayout(*(torch.tensor(part, dtype=torch.int32) for part in parts))


def make_cache(runs, heads, block_size, dtype=torch.float32, window=None):
    """A cache that holds the runs and all that they see, and each sequence's keys and values in order."""
    counts = [-(-(first + n) // block_size) for first, n in runs]
    blocks = torch.randperm(sum(counts) + 2, generator=torch.Generator().manual_seed(1))[:-2]
    starts = np.cumsum([0, *counts[:-1]])
    pool = torch.full((2, len(blocks) + 2, heads.kv, block_size, heads.size), torch.nan, dtype=dtype)
    contexts = []
    for sequence, (first, n) in enumerate(runs):
        contexts.append(randn(2, first + n, heads.kv, heads.size, seed=sequence + 1, dtype=dtype))
        kept = torch.arange(max(0, first - window + 1) if window else 0, first + n)
        held = blocks[starts[sequence] + kept // block_size]
        pool[:, held, :, kept % block_size] = contexts[-1][:, kept].transpose(0, 1)
    keys, values = (part.clone() for part in pool)
    return PagedCache(keys, values, blocks.int(), torch.tensor(starts, dtype=torch.int32)), contexts


def copy_to(device, value):
    """A copy of a tensor, or of a dataclass that holds tensors; anything else as it is."""
    if is_dataclass(value):
        return replace(value, **{f.name: copy_to(device, getattr(value, f.name)) for f in fields(value)})
    return value.to(device, copy=True) if isinstance(value, torch.Tensor) else value


@contextmanager
def tf32_allowed():
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
