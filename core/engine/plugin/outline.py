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
    tied_to: str | None = None
    """The module whose weight it applies, if it has none of its own."""


@dataclass(frozen=True, eq=False)
class Outline:
    architecture: Architecture
    config: PreTrainedConfig
    sites: tuple[SiteOutline, ...]
    target: Target

    def find(self, name: str) -> Module | None:
        """The module that goes by this name in the checkpoint, or in any other of its family."""
        return self._modules.get(self.architecture.usual_name(name))

    @cached_property
    def _modules(self) -> dict[str, Module]:
        return {
            self.architecture.usual_name(module.name): module
            for site in self.sites
            for module in site.modules
        }
