"""Every way in which two tokens make a third. Slicing 262,000 tokens in Python would take seconds."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
_CODE_BITS = 21


class Splits(NamedTuple):
    """Indices into the list of tokens, one for each split."""

    made: Integers
    left: Integers
    right: Integers


def find_splits(tokens: list[str]) -> Splits:
    codes = np.frombuffer("".join(tokens).encode("utf-32-le"), "<u4")
    lengths = np.fromiter(map(len, tokens), np.int64, len(tokens))
    up_to = _prefix_tokens(codes, lengths)
    reversed_up_to = _prefix_tokens(codes[::-1], lengths[::-1])[::-1]
    # A token's last character would pair all of it with all of the next.
    up_to[lengths.cumsum() - 1] = -1
    cuts = np.flatnonzero((up_to[:-1] >= 0) & (reversed_up_to[1:] >= 0))
    owners = np.repeat(np.arange(len(tokens)), lengths)
    return Splits(owners[cuts], up_to[cuts], len(tokens) - 1 - reversed_up_to[cuts + 1])


def _prefix_tokens(codes: NDArray[np.uint32], lengths: Integers) -> Integers:
    """For each character, the token that equals its own token up to there, or -1."""
    found = np.full(len(codes), -1)
    ends = lengths.cumsum()
    # All tokens walk down a trie together, one level at a time.
    walkers, positions, nodes = np.arange(len(lengths)), ends - lengths, np.zeros_like(lengths)
    while len(walkers) > 1:
        edges, nodes = np.unique(nodes << _CODE_BITS | codes[positions], return_inverse=True)
        is_done = positions + 1 == ends[walkers]
        token_at = np.full(len(edges), -1)
        token_at[nodes[is_done]] = walkers[is_done]
        found[positions] = token_at[nodes]
        walkers, positions, nodes = walkers[~is_done], positions[~is_done] + 1, nodes[~is_done]
    return found
