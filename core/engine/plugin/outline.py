"""What a model is made of, as far as that is known before any weight is read."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from engine.plugin.models import Architecture
from engine.plugin.sites import SiteKind
from engine.plugin.weights import Module, Target

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


@dataclass(frozen=True)
class SiteOutline:
    kind: SiteKind
    modules: tuple[Module, ...]
    """In the order of the site's segments: at a grouped site, expert by expert."""
    module_bytes: tuple[int, ...]
    """Of each module's weight, once loaded. Empty if the site is tied."""
    experts_per_token: int = 1
    tied_to: str | None = None
    """The module whose weight it applies, if it has none of its own."""

    @property
    def name(self) -> str:
        """That of its first module."""
        return self.modules[0].name

    @property
    def rows(self) -> int:
        """Its output features."""
        return sum(module.rows for module in self.modules if not module.expert)

    @property
    def num_experts(self) -> int:
        """1 unless it is grouped."""
        return (self.modules[-1].expert or 0) + 1

    @cached_property
    def nbytes(self) -> int:
        return sum(self.module_bytes)


@dataclass(frozen=True, eq=False)
class Outline:
    architecture: Architecture
    config: PreTrainedConfig
    sites: tuple[SiteOutline, ...]
    target: Target

    def find(self, name: str) -> Module | None:
        """The module that goes by this name in the checkpoint, or in any other of its family."""
        return self._modules.get(self.architecture.usual_name(name))

    def is_shared(self, site: SiteOutline) -> bool:
        """Whether it and another site apply one weight."""
        return site.name in self._shared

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
