"""Streams linear layers through the ring, or leaves them to the CPU. Each is bound to its place early."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from engine.plugin import Apply, Batch, Site, Target
from engine_offload.arrangement import NUM_SLOTS
from engine_offload.link import Link
from engine_offload.options import cpu_step_size
from engine_offload.parcels import parcel_bytes, parcel_of, unpack
from engine_offload.ring import Load, Ring
from engine_offload.schedule import Schedule, Scheduler, Turn


class _Route(NamedTuple):
    """A schedule, bound."""

    loads: list[Load]
    applies: dict[int, Apply]


class StreamedLayers:
    """Between forwards, the slots hold the first groups."""

    def __init__(self, groups: Sequence[Sequence[Site]], link: Link, target: Target) -> None:
        self.sites = [site for group in groups for site in group]
        self.cpu_bytes = 0
        """Of the forward so far."""
        sizes = [sum(parcel_bytes(each.tensors) for each in site.weights) for site in self.sites]
        turns, start = [], 0
        for number, group in enumerate(groups):
            turns.append(Turn(number % NUM_SLOTS, range(start, start := start + len(group))))
        slot_bytes = [
            max(sum(sizes[layer] for layer in turn.layers) for turn in turns[slot::NUM_SLOTS])
            for slot in range(len(turns[:NUM_SLOTS]))
        ]
        self.scheduler = Scheduler(sizes, turns, slot_bytes)
        self._slots = [target.allocate([nbytes], torch.uint8) for nbytes in slot_bytes]
        self._bound: dict[Turn, _Route] = {}
        self._route = self._usual = self._bind(turns, {})
        self._num_tokens = 0
        self._shared: dict[int | None, _Route] = {}
        self.applies: dict[Site, Apply] = {
            site: partial(self._apply, layer) for layer, site in enumerate(self.sites)
        }
        self.ring = Ring(self._usual.loads, link, is_cyclic=True)
        self.finish()

    def share(self, size: int, schedule: Schedule, on_cpu: Mapping[int, Apply]) -> None:
        """Follow it in steps of this size."""
        self._shared[size] = self._bind(schedule, on_cpu)

    def start(self, num_tokens: int) -> None:
        self.cpu_bytes, self._num_tokens = 0, num_tokens
        if (route := self._shared.get(cpu_step_size(num_tokens), self._usual)) is not self._route:
            # Where nothing streams, the slots must still be refilled after a forward that broke off.
            self.ring.expect(route.loads or self._usual.loads)
            self._route = route

    def finish(self) -> None:
        self.ring.rewind()
        self.ring.join()

    def _bind(self, schedule: Schedule, on_cpu: Mapping[int, Apply]) -> _Route:
        route = _Route([], {})
        for turn in schedule:
            if turn.slot is None:
                (layer,) = turn.layers
                route.applies[layer] = partial(self._hand_over, self.scheduler.sizes[layer], on_cpu[layer])
                continue
            # The ring knows a load by its identity, so all schedules must have the very same first ones.
            if turn not in self._bound:
                self._bound[turn] = self._bind_group(turn.slot, turn.layers)
            route.loads.extend(self._bound[turn].loads)
            route.applies.update(self._bound[turn].applies)
        return route

    def _bind_group(self, number: int, layers: range) -> _Route:
        copies: list[tuple[Tensor, Tensor]] = []
        load, slot = Load(number, copies), self._slots[number]
        applies: dict[int, Apply] = {}
        for layer in layers:
            site, bound = self.sites[layer], []
            for weight in site.weights:
                parcel = parcel_of(weight.tensors)
                place, slot = slot[: len(parcel)], slot[len(parcel) :]
                copies.append((place, parcel))
                bound.append(weight.with_tensors(unpack(place, weight.tensors)))
            applies[layer] = partial(self._stream, load, layer == layers[-1], site.product(bound))
        return _Route([load], applies)

    def _apply(self, layer: int, x: Tensor, batch: Batch) -> Tensor:
        # A model may give a layer several rows for each token, and the CPU has no room for those.
        route = self._route if len(x) <= self._num_tokens else self._usual
        return route.applies[layer](x, batch)

    def _stream(self, load: Load, is_last: bool, product: Apply, x: Tensor, batch: Batch) -> Tensor:
        self.ring.acquire(load)
        out = product(x, batch)
        if is_last:
            self.ring.release(load)
        return out

    def _hand_over(self, nbytes: int, product: Apply, x: Tensor, batch: Batch) -> Tensor:
        self.cpu_bytes += nbytes
        return product(x, batch)
