"""The places where plugins wrap a model: sites, which apply a weight, and scopes, which run many."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, Literal, TypeAlias, TypeVar

from engine.plugin.batch import Batch
from engine.plugin.peers import ALONE, Peers
from engine.plugin.weights import ExpertStack, Module, ModuleKind, Shard, Target, Weight

if TYPE_CHECKING:
    from torch import Tensor

SiteKind: TypeAlias = ModuleKind | Literal["grouped"]
State: TypeAlias = "tuple[Tensor, ...]"
Apply: TypeAlias = Callable[["Tensor", Batch], "Tensor"]
Forward: TypeAlias = Callable[["State", Batch], "State"]
T = TypeVar("T")


@dataclass(frozen=True)
class Segment:
    """A shard of a module, which fills the site's output features from `offset` on.

    On one rank, each module is one segment. On several, a module that is stored fused has one for each part.
    """

    module: Module
    shard: Shard
    offset: int


@dataclass(frozen=True, eq=False)
class Site:
    """Where a weight is applied. Modules that read the same input, like q, k and v, share one site.

    Wrappers see features in Hugging Face order, before any bias and before the ranks' outputs are combined.
    An embedding's input is token ids, counted from its shard's first row. Other ranks' tokens come as any.
    A grouped site holds the same projections of all a layer's experts, and acts as `Kernels.grouped_linear`
    with `batch.routing`: its output has a row for each pair of a token and an expert, not yet weighted.

    Internal, and free to change: `reach`.
    """

    kind: SiteKind
    segments: tuple[Segment, ...]
    weights: tuple[Weight, ...]
    """One, or one per segment if they would not join. Tied sites hold the same object.

    A grouped site has an `ExpertStack` for each set of its weights that are alike.
    They may lie on the host, so a wrapper reads them only through `read_rows` or `materialize`.
    """
    target: Target
    reach: Callable[[Weight], Weight] | None = None
    """If the weights lie on the host, their store's `materialize`."""
    peers: Peers = ALONE

    @property
    def is_on_host(self) -> bool:
        """Whether a placement backend holds its weights."""
        return self.reach is not None

    def materialize(self, segment: Segment) -> tuple[Weight, int]:
        """A weight that the device can read, and the row of it at which the shard starts. Do not keep it."""
        if segment.module.expert is not None:
            return self._copy_expert(segment.module.expert, segment.offset)
        if len(self.weights) == 1:
            weight, row = self.weights[0], segment.offset
        else:
            weight, row = self.weights[self.segments.index(segment)], 0
        return self.reach(weight) if self.reach else weight, row

    def read_rows(self, segment: Segment, most_values: int, stride: int = 1) -> Iterator[Tensor]:
        """The shard's rows, unpacked on the device. They come in pieces, each of one row at least."""
        import torch

        (weight, first), shard = self.materialize(segment), segment.shard
        ids = torch.arange(
            first, first + len(shard.rows), stride, dtype=torch.int32, device=self.target.device
        )
        return map(weight.lookup, ids.split(max(most_values // len(shard.columns), 1)))

    def product(self, weights: Sequence[Weight]) -> Apply:
        """What the site computes, given its weights on the device: its own, or the same in other memory."""
        if self.kind == "grouped":
            return self._grouped_product([weight for weight in weights if isinstance(weight, ExpertStack)])
        import torch

        parts = [weight.lookup if self.kind == "embedding" else weight.apply for weight in weights]
        if len(parts) > 1:
            return lambda x, batch: torch.cat([part(x) for part in parts], dim=1)
        whole = parts[0]
        return lambda x, batch: whole(x)

    def _grouped_product(self, stacks: Sequence[ExpertStack]) -> Apply:
        width = max(segment.offset + len(segment.shard.rows) for segment in self.segments)

        def apply(x: Tensor, batch: Batch) -> Tensor:
            assert batch.routing, "a grouped site is given the routing"
            if len(stacks) == 1:
                return stacks[0].apply_grouped(x, batch.routing)
            out = x.new_zeros(batch.routing.experts.numel(), width)
            for stack in stacks:
                part = stack.apply_grouped(x, batch.routing)
                out.narrow(1, stack.offset, part.shape[1]).add_(part)
            return out

        return apply

    def _copy_expert(self, expert: int, offset: int) -> tuple[Weight, int]:
        stacks = (each for each in self.weights if isinstance(each, ExpertStack) and each.offset <= offset)
        for stack in sorted(stacks, key=lambda stack: -stack.offset):
            if (slot := expert if stack.slots is None else int(stack.slots[expert])) >= 0:
                own = stack.like.with_tensors({name: tensor[slot] for name, tensor in stack.tensors.items()})
                return own.copy_to_device(), offset - stack.offset
        raise AssertionError("every expert is in a stack")


@dataclass(frozen=True, eq=False)
class Scope:
    """A block, from hidden state to hidden state; or the model, from `(token ids,)` to `(hidden,)`.

    In a pipeline, the model is this rank's part of it. Where another rank goes before or after, it takes or
    gives a block's state.
    """

    kind: Literal["block", "model"]
    name: str
    sites: tuple[Site, ...]
    target: Target


@dataclass(frozen=True)
class Wrapper(Generic[T]):
    """`call(inner, x, batch)` runs in place of `inner(x, batch)`, if negotiation left `feature` on.

    A lower order is nearer to the weight, and equal orders go by the feature's name. Those that replace the
    weight's product are below 100, and adapters are at 100.
    """

    feature: str
    order: int
    call: Callable[[Callable[[T, Batch], T], T, Batch], T]
