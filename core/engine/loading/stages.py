"""Divides the layers among a pipeline's stages, so that each fills about the same share of its memory."""

import itertools
from collections.abc import Sequence


def divide_layers(layer_bytes: Sequence[int], capacities: Sequence[int]) -> tuple[int, ...]:
    """How many each stage gets: at least one. The first and last sizes include the embedding and the head."""
    before = [0, *itertools.accumulate(layer_bytes)]
    # By the layers that they cover, the best of the stages so far. Squares are least where shares are equal.
    best: dict[int, tuple[float, tuple[int, ...]]] = {0: (0, ())}
    for num_earlier, capacity in enumerate(capacities):
        best = {
            end: min(
                (cost + (before[end] - before[start]) ** 2 / max(capacity, 1), (*counts, end - start))
                for start, (cost, counts) in best.items()
                if start < end
            )
            for end in range(num_earlier + 1, len(before))
        }
    return best[len(layer_bytes)][1]
