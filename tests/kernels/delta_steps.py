"""Seeded steps of a Gated DeltaNet layer, in which all that a kernel must not read holds NaN."""

from typing import NamedTuple

import torch
from torch import Tensor

from engine.kernels import DeltaRule, StateCache, TokenLayout, load_kernels
from tests.kernels.batches import copy_to, make_layout, randn


class Heads(NamedTuple):
    keys: int
    values: int
    key_size: int
    value_size: int
    taps: int = 4

    def __str__(self):
        return f"{self.keys}x{self.key_size}-{self.values}x{self.value_size}-{self.taps}"

    @property
    def widths(self):
        """Of q, k, v and z."""
        return [self.keys * self.key_size] * 2 + [self.values * self.value_size] * 2


class Step(NamedTuple):
    qkvz: Tensor
    ba: Tensor
    rule: DeltaRule
    recent_inputs: Tensor
    memories: Tensor
    runs: Tensor
    layout: TokenLayout

    def to(self, device):
        return Step(*(copy_to(device, part) for part in self))


def make_step(heads, runs, dtype=torch.float32, padding=0):
    """`runs` holds each sequence's number of rows, source and target. There is padding of every kind."""
    counts, sources, targets = torch.tensor(runs).T
    tokens, channels = int(counts.sum()), sum(heads.widths[:3])
    qkvz = randn(tokens + padding, sum(heads.widths), dtype=dtype)
    ba = randn(tokens + padding, 2 * heads.values, seed=1, dtype=dtype)
    qkvz[tokens:] = ba[tokens:] = torch.nan
    # The heads remember from a few tokens to a few hundred.
    rates, biases = torch.linspace(-5, 0, heads.values), randn(heads.values, seed=2) / 2 - 1
    weights, norm = randn(channels, heads.taps, seed=3) / 2, 1 + randn(heads.value_size, seed=4) / 4
    slots = int(max(*sources, *targets)) + 2
    recent_inputs = randn(slots, heads.taps - 1, channels, seed=5)
    memories = randn(slots, heads.values, heads.key_size, heads.value_size, seed=6) / 4
    unread = [slot for slot in range(slots) if slot not in sources]
    recent_inputs[unread] = memories[unread] = torch.nan
    table = torch.stack([counts.cumsum(0) - counts, counts, sources, targets], 1).int()
    table = torch.cat([table, table.new_zeros(padding, 4)])
    layout = make_layout([(0 if source < 0 else 5, count) for count, source, _ in runs], padding, padding)
    return Step(
        qkvz, ba, DeltaRule(weights, rates, biases, norm, 1e-6), recent_inputs, memories, table, layout
    )


def advance(kernels, qkvz, ba, rule, recent_inputs, memories, runs, layout):
    """The result of the named kernel set, and the states, which it has changed in place."""
    cache = StateCache((recent_inputs, memories), runs)
    return load_kernels(kernels).delta_rule(qkvz, ba, rule, cache, layout), recent_inputs, memories
