"""Where a model's modules stand in an adapter's table, and how much room an adapter may take."""

from functools import cached_property
from typing import NamedTuple

from engine.plugin import Module, Outline, SiteOutline

# Values at which each of an adapter's matrices and vectors starts.
ALIGNMENT = 64


class SiteLayout(NamedTuple):
    number: int
    first_entry: int
    inputs: int
    widths: tuple[int, ...]
    """Of its segments, or of one expert's."""
    max_rank: int


class Layout:
    """An adapter is a run of values, and a table with an *entry* for each module, in the sites' order."""

    def __init__(self, outline: Outline, max_rank: int) -> None:
        self.outline, self.target, self.max_rank = outline, outline.target, max_rank
        self.entries: dict[Module, int] = {}
        self.sites: dict[Module, SiteLayout] = {}
        """By their first modules."""
        self.slot_values = 0
        for site in outline.sites:
            self._add(site)

    @cached_property
    def embedding(self) -> Module:
        return next(module for module in self.entries if module.kind == "embedding")

    @cached_property
    def head(self) -> Module:
        return next(module for module in self.entries if module.kind == "head")

    def _add(self, site: SiteOutline) -> None:
        widths = tuple(shape_of(module)[0] for module in site.modules if not module.expert)
        # PEFT adapts an expert's gate and up as one matrix, of twice the rank that the user asked for.
        max_rank = self.max_rank * (len(widths) if site.kind == "grouped" else 1)
        self.sites[site.modules[0]] = SiteLayout(
            len(self.sites), len(self.entries), shape_of(site.modules[0])[1], widths, max_rank
        )
        for module in site.modules:
            self.entries[module] = len(self.entries)
            outputs, inputs = shape_of(module)
            self.slot_values += sum(map(aligned, (self.max_rank * inputs, max_rank * outputs, outputs)))


def shape_of(module: Module) -> tuple[int, int]:
    """Its outputs and its inputs."""
    return (module.columns, module.rows) if module.kind == "embedding" else (module.rows, module.columns)


def aligned(count: int) -> int:
    return -(-count // ALIGNMENT) * ALIGNMENT
