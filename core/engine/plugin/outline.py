"""What a model is made of, as far as that is known before any weight is read."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from engine.plugin.models import Architecture
from engine.plugin.sites import Segment, SiteKind
from engine.plugin.weights import Module, Target

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


@dataclass(frozen=True)
class SiteOutline:
    kind: SiteKind
    segments: tuple[Segment, ...]
    """At a grouped site, expert by expert."""
    segment_bytes: tuple[int, ...]
    """Of each one's weight, once loaded. Empty if the site is tied."""
    experts_per_token: int = 1
    tied_to: str | None = None
    """The module whose weight it applies, if it has none of its own."""

    @cached_property
    def modules(self) -> tuple[Module, ...]:
        return tuple(dict.fromkeys(segment.module for segment in self.segments))

    @property
    def name(self) -> str:
        """That of its first module."""
        return self.segments[0].module.name

    @cached_property
    def rows(self) -> int:
        """Its output features."""
        return sum(len(segment.shard.rows) for segment in self.segments if not segment.module.expert)

    @property
    def columns(self) -> int:
        """Its input features."""
        return len(self.segments[0].shard.columns)

    @property
    def num_experts(self) -> int:
        """1 unless it is grouped."""
        return (self.segments[-1].module.expert or 0) + 1

    @cached_property
    def nbytes(self) -> int:
        return sum(self.segment_bytes)


@dataclass(frozen=True, eq=False)
class Outline:
    """Of the whole model, or of one rank's share.

    Internal, and free to change: `part_of` and `unused`.
    """

    architecture: Architecture
    config: PreTrainedConfig
    sites: tuple[SiteOutline, ...]
    target: Target
    part_of: Outline | None = None
    unused: tuple[str, ...] = ()
    """How the names start that the model skips, whether or not the checkpoint has them."""

    @property
    def whole(self) -> Outline:
        return self.part_of or self

    def find(self, name: str) -> Module | None:
        """The module that goes by this name in the checkpoint, or in any other of its family."""
        return self._modules.get(self.architecture.usual_name(name))

    def never_uses(self, name: str) -> bool:
        """Whether this tensor would be of no use to the model, as a vision tower's are."""
        return self.architecture.usual_name(name).startswith(self._unused)

    def is_shared(self, site: SiteOutline) -> bool:
        """Whether it and another site apply one weight."""
        return site.name in self._shared

    @cached_property
    def _unused(self) -> tuple[str, ...]:
        return tuple(map(self.architecture.usual_name, self.unused))

    @cached_property
    def _shared(self) -> set[str]:
        return {name for site in self.sites if site.tied_to for name in (site.name, site.tied_to)}

    @cached_property
    def _modules(self) -> dict[str, Module]:
        return {
            self.architecture.usual_name(module.name): module
            for site in self.sites
            for module in site.modules
        }
