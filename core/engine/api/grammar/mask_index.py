"""The front's record of the masks that a worker holds.

Completions pass through the same states again and again. To send their masks at every step, a megabyte for
64, would take a server longer than to compute them.
"""

import secrets
from collections import OrderedDict
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from engine.runtime.messages import Masks

Mask: TypeAlias = NDArray[np.int32]


class MaskIndex:
    """The least recently used goes first, so there must be a slot for each sample of a step."""

    def __init__(self, num_slots: int, num_words: int) -> None:
        self._num_slots, self._num_words = num_slots, num_words
        self._slots: OrderedDict[bytes, int] = OrderedDict()
        # Python's own hash would take a tenth of the front's time. The seed hinders forged collisions.
        self._seed = secrets.randbits(64)
        self._everything = np.full(num_words, -1, np.int32)
        self._digest_of_everything = xxh3_128_digest(self._everything.data, self._seed)

    def describe(self, masks: Sequence[Mask | None]) -> Masks:
        """For a step that the worker is sure to get. None allows every token."""
        slots, new, slot_of = self._slots, dict[int, Mask](), []
        for mask in masks:
            digest = self._digest_of_everything if mask is None else xxh3_128_digest(mask.data, self._seed)
            if digest in slots:
                slots.move_to_end(digest)
            else:
                slots[digest] = len(slots) if len(slots) < self._num_slots else slots.popitem(last=False)[1]
                new[slots[digest]] = self._everything if mask is None else mask
            slot_of.append(slots[digest])
        bits = np.array([*new.values()], np.int32).reshape(len(new), self._num_words)
        return Masks(np.array(slot_of, np.int32), np.array(list(new), np.int64), bits)
