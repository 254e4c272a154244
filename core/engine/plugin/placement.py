"""How a backend keeps weights on the host: a `Placement` in the plan, and its `WeightStore` in the worker."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from engine.plugin.batch import Batch
from engine.plugin.outline import SiteOutline
from engine.plugin.plan import HostWeights, Plan
from engine.plugin.sites import Apply, Forward, Site, State
from engine.plugin.weights import Weight

if TYPE_CHECKING:
    from torch import Tensor

_PARTS = {"linear": "layers", "grouped": "experts", "router": "routers"}


@dataclass(frozen=True)
class Room:
    """The memory that is left for weights."""

    device_bytes: int
    """After reservations, activations, and a KV cache for `max_model_len`, or else for 4,096 tokens."""
    host_bytes: int
    stand_in_bytes: Mapping[str, int] = field(default_factory=dict)
    """By name: what a site leaves on the device if it moves to the host, for speculation to draft with."""

    def left_behind(self, sites: Iterable[SiteOutline]) -> int:
        return sum(self.stand_in_bytes.get(site.name, 0) for site in sites)


@dataclass(frozen=True)
class Placement(ABC):
    feature: str
    """One that has `traits.PLACES_WEIGHTS`."""
    sites: Sequence[SiteOutline]
    """Those whose weights live on the host. A weight that two sites share cannot."""
    buffer_bytes: int
    """What the store holds on the device in their place."""

    @property
    def host_bytes(self) -> int:
        return sum(site.nbytes for site in self.sites)

    def link_bytes(self, num_tokens: int) -> int:
        """What a step of so many tokens copies to the device, if no cache has any of it."""
        return self.host_bytes

    def describe(self, plan: Plan, room: Room) -> HostWeights:
        """Its entry in the plan."""
        parts: Counter[str] = Counter()
        for site in self.sites:
            parts[_PARTS.get(site.kind, site.kind)] += site.nbytes
        return HostWeights(
            feature=self.feature,
            host_bytes=dict(parts),
            buffer_bytes=self.buffer_bytes,
            token_link_bytes=self.link_bytes(1),
            step_link_bytes=self.link_bytes(plan.max_num_batched_tokens),
            stand_in_bytes=room.left_behind(self.sites),
        )

    @abstractmethod
    def open_store(self) -> WeightStore:
        """In the worker, before any weight is read."""


@dataclass(frozen=True)
class Setback:
    """Something that a store has to do without, and that also rules out graphs."""

    name: str
    reason: str


class WeightStore(ABC):
    """Holds weights in host memory, and brings them to the device when they are needed.

    The core loads each weight on the device as usual, then moves it to what `allocate` gives.
    """

    setback: Setback | None = None
    """Read after `bind`."""

    def allocate(self, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Host tensors of these shapes and dtypes: contiguous, and aligned to 16 bytes."""
        return {name: tensor.new_empty(tensor.shape, device="cpu") for name, tensor in like.items()}

    @abstractmethod
    def bind(self, sites: Sequence[Site]) -> Sequence[Apply]:
        """What applies each of the placement's sites, which come in its order. Wrappers go round that."""

    def revise(self, host_weights: HostWeights) -> HostWeights:
        """After `bind`: its entry in the plan, with whatever it has measured."""
        return host_weights

    def forward(self, inner: Forward, state: State, batch: Batch) -> State:
        """Runs round the model's forward, inside any wrapper."""
        return inner(state, batch)

    def materialize(self, weight: Weight) -> Weight:
        """A weight that it holds, as one that the device can read outside a forward."""
        return weight.copy_to_device()

    def recover(self) -> None:  # noqa: B027
        """The last forward broke off at some unknown point, and the next one is about to start."""

    def counters(self) -> Mapping[str, int]:
        """Totals since it was opened. This may wait for the device."""
        return {}

    def close(self) -> None:  # noqa: B027
        """Let go of all memory. The device is idle."""
