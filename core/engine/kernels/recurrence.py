"""What kernels are told about layers that keep a state of fixed size for each sequence."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

RUN_FIELDS = 4
L2_NORM_EPS = 1e-6


@dataclass(frozen=True, slots=True)
class StateCache:
    """One layer's states, and which of them each sequence of a step starts from and leaves.

    A *run* is a sequence's `(first row, number of rows, source slot, target slot)`. Source -1 stands for
    zeros. A source other than the target is a snapshot: it stays as it is, and several runs may have it. A
    target is no other run's source or target, and may hold anything, NaN included, unless it is the source.
    Padding runs have no rows, and touch no slot.

    A GPU may read runs and states while earlier kernels of the set still run. So a cache serves one call a
    step, and a copy or one of torch's operations must lie between steps.
    """

    tensors: tuple[Tensor, ...]  # float32 [slots, ...], contiguous
    runs: Tensor  # int32 [sequences, 4]


@dataclass(frozen=True, slots=True)
class DeltaRule:
    """The float32 parameters of a Gated DeltaNet layer, on one rank.

    Its state is two tensors: the last inputs of the convolution, `[slots, taps - 1, channels]`, oldest first,
    and the memories, `[slots, value heads, key size, value size]`. The channels are q, k and v.
    """

    convolution: Tensor  # [channels, taps]; the last tap meets the current token
    log_decay_rates: Tensor  # [value heads]
    step_biases: Tensor  # [value heads]
    norm: Tensor  # [value size]
    eps: float


class DeltaSizes(NamedTuple):
    """What the shapes of a layer's parameters and states imply."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    channels: int
    width: int  # of `qkvz`

    @classmethod
    def of(cls, rule: DeltaRule, cache: StateCache) -> DeltaSizes:
        (channels, taps), (_, heads, key_size, value_size) = rule.convolution.shape, cache.tensors[1].shape
        key_heads = (channels - heads * value_size) // (2 * key_size)
        return cls(key_heads, heads, key_size, value_size, taps, channels, channels + heads * value_size)
