"""The front's record of the masks that a worker holds.

Completions pass through the same states again and again. To send their masks at every step, a megabyte for
64, would take a server longer than to compute them.
"""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from engine.runtime.messages import Masks


class MaskIndex:
    """The least recently used goes first, so there must be a slot for each sample of a step."""

    def __init__(self, num_slots: int, num_words: int) -> None:
        self._num_slots, self._num_words = num_slots, num_words
        self._slots: OrderedDict[bytes, int] = OrderedDict()
        self._everything = b"\xff" * (4 * num_words)

    def describe(self, masks: Sequence[bytes | None]) -> Masks:
        """For a step that the worker is sure to get. None allows every token."""
        slots, new, slot_of = self._slots, dict[int, bytes](), []
        for given in masks:
            if (mask := given or self._everything) in slots:
                slots.move_to_end(mask)
            else:
                slots[mask] = len(slots) if len(slots) < self._num_slots else slots.popitem(last=False)[1]
                new[slots[mask]] = mask
            slot_of.append(slots[mask])
        bits = np.frombuffer(bytearray().join(new.values()), np.int32).reshape(len(new), self._num_words)
        return Masks(np.array(slot_of, np.int32), np.array(list(new), np.int64), bits)
