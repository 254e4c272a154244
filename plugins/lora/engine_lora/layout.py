"""Where a model's modules stand in an adapter's table, and how much room an adapter may take."""

from typing import NamedTuple

from engine.plugin import Module, Outline, SiteOutline

# Values at which each of an adapter's matrices and vectors starts.
ALIGNMENT = 64


class SiteLayout(NamedTuple):
    number: int
    first_entry: int
    inputs: int
    widths: tuple[int, ...]
    """Of its modules, or of one expert's."""
    max_rank: int


class Part(NamedTuple):
    """The features of a module that an outline has."""

    outputs: list[range]
    inputs: range

    @property
    def shape(self) -> tuple[int, int]:
        return sum(map(len, self.outputs)), len(self.inputs)


class Layout:
    """An adapter is a run of values, and a table with an *entry* for each module, in the sites' order.

    The front lays adapters out for the whole model, and each rank again for its share.
    """

    def __init__(self, outline: Outline, max_rank: int) -> None:
        self.outline, self.target, self.max_rank = outline, outline.target, max_rank
        self.entries: dict[Module, int] = {}
        self.parts: dict[Module, Part] = {}
        self.sites: dict[Module, SiteLayout] = {}
        """By their first modules."""
        self.slot_values = 0
        for site in outline.sites:
            self._add(site)

    @property
    def is_whole(self) -> bool:
        return self.outline.sites == self.outline.whole.sites

    @property
    def whole_modules(self) -> list[Module]:
        """By their entries in the front's layout."""
        return [module for site in self.outline.whole.sites for module in site.modules]

    @property
    def hidden_size(self) -> int:
        return next(site.columns for site in self.outline.whole.sites if site.kind == "head")

    @property
    def head_rows(self) -> range:
        """The tokens that it has of the head. A stage may have none."""
        heads = (site.segments[0].shard.rows for site in self.outline.sites if site.kind == "head")
        return next(heads, range(0))

    @property
    def embeddings(self) -> dict[int, SiteOutline]:
        """By their numbers among the sites."""
        return {number: site for number, site in enumerate(self.outline.sites) if site.kind == "embedding"}

    def _add(self, site: SiteOutline) -> None:
        for segment in site.segments:
            rows, columns = segment.shard.rows, segment.shard.columns
            gives, takes = (columns, rows) if site.kind == "embedding" else (rows, columns)
            self.parts.setdefault(segment.module, Part([], takes)).outputs.append(gives)
        shapes = [self.parts[module].shape for module in site.modules]
        widths = tuple(outputs for outputs, _ in shapes[: len(shapes) // site.num_experts])
        # PEFT adapts an expert's gate and up as one matrix, of twice the rank that the user asked for.
        max_rank = self.max_rank * (len(widths) if site.kind == "grouped" else 1)
        self.sites[site.modules[0]] = SiteLayout(
            len(self.sites), len(self.entries), shapes[0][1], widths, max_rank
        )
        for module, (outputs, inputs) in zip(site.modules, shapes, strict=True):
            self.entries[module] = len(self.entries)
            self.slot_values += sum(map(aligned, (self.max_rank * inputs, max_rank * outputs, outputs)))


def shape_of(module: Module) -> tuple[int, int]:
    """Its outputs and its inputs."""
    return (module.columns, module.rows) if module.kind == "embedding" else (module.rows, module.columns)


def aligned(count: int) -> int:
    return -(-count // ALIGNMENT) * ALIGNMENT
