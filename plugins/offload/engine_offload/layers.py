"""Streams linear layers through the ring. Each weight is bound once to its place in a slot."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from engine.plugin import Apply, Batch, Site, Target
from engine_offload.arrangement import NUM_SLOTS
from engine_offload.link import Link
from engine_offload.parcels import parcel_bytes, parcel_of, unpack
from engine_offload.ring import Load, Ring


class StreamedLayers:
    """Between forwards, the slots hold the first groups."""

    def __init__(self, groups: Sequence[Sequence[Site]], link: Link, target: Target) -> None:
        sizes = [
            sum(parcel_bytes(each.tensors) for site in group for each in site.weights) for group in groups
        ]
        slots = [
            target.allocate([max(sizes[slot::NUM_SLOTS])], torch.uint8)
            for slot in range(len(groups[:NUM_SLOTS]))
        ]
        self.applies: dict[Site, Apply] = {}
        loads = [
            self._bind(group, turn % NUM_SLOTS, slots[turn % NUM_SLOTS]) for turn, group in enumerate(groups)
        ]
        self.ring = Ring(loads, link, is_cyclic=True)
        self.finish()

    def finish(self) -> None:
        self.ring.rewind()
        self.ring.join()

    def _bind(self, group: Sequence[Site], number: int, slot: Tensor) -> Load:
        copies: list[tuple[Tensor, Tensor]] = []
        load = Load(number, copies)
        for site in group:
            bound = []
            for weight in site.weights:
                parcel = parcel_of(weight.tensors)
                place, slot = slot[: len(parcel)], slot[len(parcel) :]
                copies.append((place, parcel))
                bound.append(weight.with_tensors(unpack(place, weight.tensors)))
            self.applies[site] = partial(self._apply, load, site is group[-1], site.product(bound))
        return load

    def _apply(self, load: Load, is_last: bool, product: Apply, x: Tensor, batch: Batch) -> Tensor:
        self.ring.acquire(load)
        out = product(x, batch)
        if is_last:
            self.ring.release(load)
        return out
