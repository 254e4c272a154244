"""The places where plugins wrap a model: sites, which apply a weight, and stages, which run many."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, Literal, TypeAlias, TypeVar

from engine.plugin.batch import Batch
from engine.plugin.weights import Module, ModuleKind, Shard, Target, Weight

if TYPE_CHECKING:
    from torch import Tensor

SiteKind: TypeAlias = ModuleKind | Literal["grouped"]
State: TypeAlias = "tuple[Tensor, ...]"
Apply: TypeAlias = Callable[["Tensor", Batch], "Tensor"]
Forward: TypeAlias = Callable[["State", Batch], "State"]
T = TypeVar("T")


@dataclass(frozen=True)
class Segment:
    """One module's share of a site: its shard fills the site's output features from `offset` on."""

    module: Module
    shard: Shard
    offset: int


@dataclass(frozen=True, eq=False)
class Site:
    """Where a weight is applied. Modules that read the same input, like q, k and v, share one site.

    Wrappers see features in Hugging Face order, before any bias. An embedding's input is token ids.
    A grouped site holds the same projections of all a layer's experts, and acts as `Kernels.grouped_linear`
    with `batch.routing`: its output has a row for each pair of a token and an expert, not yet weighted.
    """

    kind: SiteKind
    segments: tuple[Segment, ...]
    weights: tuple[Weight, ...]
    """One, or one per segment if they would not join. Tied sites hold the same object.

    A grouped site has an `ExpertStack` for each set of its weights that are alike.
    """
    target: Target


@dataclass(frozen=True, eq=False)
class Stage:
    """A block, from hidden state to hidden state; or the model, from `(token ids,)` to `(hidden,)`."""

    kind: Literal["block", "model"]
    name: str
    sites: tuple[Site, ...]
    target: Target


@dataclass(frozen=True)
class Wrapper(Generic[T]):
    """`call(inner, x, batch)` runs in place of `inner(x, batch)`, if negotiation left `feature` on.

    A lower order is nearer to the weight, and equal orders go by the feature's name.
    """

    feature: str
    order: int
    call: Callable[[Callable[[T, Batch], T], T, Batch], T]
