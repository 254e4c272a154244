"""Records the parts that a model declares, and finds the format of each weight."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.errors import CheckpointError, PluginError, UnsupportedError, abridge
from engine.loading.paging import DeclaredCache
from engine.plugin import Apply, Checkpoint, Format, Forward, Module, Settings, Slot, TensorInfo, WeightSpec
from engine.plugin.dimensions import Dimension, Extent, Size, count_features
from engine.plugin.host import PluginHost
from engine.plugin.sites import SiteKind

# Old exports saved these buffers, which follow from the config.
_ROPE_BUFFERS = "rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached"
# Calibrated for an 8-bit cache, whatever the weights' format. Ours has no scales.
_CACHE_SCALES = ".k_scale", ".v_scale"


@dataclass(frozen=True, eq=False)
class DeclaredSite:
    modules: tuple[Module, ...]
    rows: tuple[Size, ...]
    """Of each module."""
    columns: int | Extent
    num_earlier_blocks: int
    tied_to: str | None = None
    experts_per_token: int = 1
    is_summed: bool = True
    """Over the ranks, if its columns are cut."""
    slot: Slot[Apply] = field(default_factory=Slot)

    @property
    def name(self) -> str:
        return self.modules[0].name

    @property
    def kind(self) -> SiteKind:
        return self.modules[0].kind if self.modules[0].expert is None else "grouped"


class DeclaredVector(NamedTuple):
    info: TensorInfo
    size: Size
    plus: float
    times: float
    slot: Slot[Tensor]


class DeclaredState(NamedTuple):
    layer: int
    shapes: tuple[tuple[Size, ...], ...]


class DeclaredBlock(NamedTuple):
    name: str
    forward: Forward


class Skeleton:
    """The `ModelBuilder`. The model gets empty slots from it, which the load pipeline fills."""

    def __init__(
        self, checkpoint: Checkpoint, host: PluginHost, settings: Settings, dtype: torch.dtype
    ) -> None:
        self.dtype = dtype
        self._checkpoint, self._host, self._settings = checkpoint, host, settings
        self.specs: dict[Module, WeightSpec] = {}
        self.sites: list[DeclaredSite] = []
        self.blocks: list[DeclaredBlock] = []
        self.vectors: list[DeclaredVector] = []
        self.constants: list[tuple[Tensor, Slot[Tensor]]] = []
        self.caches: list[DeclaredCache] = []
        self.states: list[DeclaredState] = []
        self.bound_layers: set[int] = set()
        """Those that must be in the same stage as the one before."""
        self.skipped: list[str] = []
        """The parts that are worth a line in the log."""
        self.unused: list[str] = []
        """How the names begin of all tensors that stay unread."""

    def has(self, name: str) -> bool:
        return name in self._stored_names

    def skip(self, name: str, *, quietly: bool = False) -> None:
        self.unused.append(f"{name}.")
        if self.has(name) and not quietly:
            self.skipped.append(name)

    def embedding(self, name: str, rows: int, columns: int, *, tied_to: str | None = None) -> Apply:
        if tied_to and self.has(tied_to) and not self.has(name):
            head = self._checkpoint.expect(f"{tied_to}.weight", (rows, columns))
            self._checkpoint.carve(head, (), f"{name}.weight")
            self._stored_names.remove(tied_to)
        return self._add({Module(name, "embedding", rows, columns): _vocabulary(rows)}, columns)

    def linear(
        self, rows: Mapping[str, Size], columns: int | Extent, *, bias: bool = False, summed: bool = True
    ) -> Apply:
        modules = {
            Module(name, "linear", count_features(size), count_features(columns), has_bias=bias): size
            for name, size in rows.items()
        }
        for module in modules if bias else ():
            self._checkpoint.expect(f"{module.name}.bias", (module.rows,))
        return self._add(modules, columns, is_summed=summed)

    def router(self, name: str, num_experts: int, columns: int) -> Apply:
        return self._add({Module(name, "router", num_experts, columns): num_experts}, columns)

    def experts(
        self,
        name: str,
        count: int,
        rows: Mapping[str, Size],
        columns: int | Extent,
        *,
        per_token: int,
        merged: str | None = None,
    ) -> Apply:
        shape = count, sum(map(count_features, rows.values())), count_features(columns)
        source, modules = self._expect_merged(merged, shape) if merged else None, {}
        for expert in range(count):
            start = 0
            for projection, size in rows.items():
                module = Module(
                    f"{name}.{expert}.{projection}", "linear", count_features(size), shape[2], expert
                )
                modules[module] = size
                # Formats then meet one spelling only.
                if source:
                    index = expert, slice(start, start + module.rows)
                    self._checkpoint.carve(source, index, f"{module.name}.weight")
                start += module.rows
        return self._add(modules, columns, experts_per_token=per_token, is_summed=False)

    def head(self, name: str, rows: int, columns: int, *, tied_to: str | None = None) -> Apply:
        # Fine-tunes untie the head without saying so in the config, so a stored one always counts.
        tied_to = None if self.has(name) else tied_to
        return self._add({Module(name, "head", rows, columns): _vocabulary(rows)}, columns, tied_to)

    def vector(
        self, name: str, size: Size, *inner: int, plus: float = 0.0, times: float = 1.0
    ) -> Slot[Tensor]:
        info = self._checkpoint.expect(name, (count_features(size), *inner))
        self.vectors.append(DeclaredVector(info, size, plus, times, Slot()))
        return self.vectors[-1].slot

    def constant(self, tensor: Tensor) -> Slot[Tensor]:
        self.constants.append((tensor, Slot()))
        return self.constants[-1][1]

    def kv_cache(
        self,
        heads: int | Extent,
        head_size: int,
        *,
        window: int | None = None,
        stale_after: int | None = None,
    ) -> int:
        self.caches.append(DeclaredCache(len(self.blocks), heads, head_size, window, stale_after))
        return len(self.caches) - 1

    def share_kv_cache(self, index: int) -> None:
        self.bound_layers.update(range(self.caches[index].layer + 1, len(self.blocks) + 1))

    def state(self, *shapes: tuple[Size, ...]) -> int:
        self.states.append(DeclaredState(len(self.blocks), shapes))
        return len(self.states) - 1

    def block(self, name: str, forward: Forward) -> None:
        self.blocks.append(DeclaredBlock(name, forward))

    def spec_of(self, site: DeclaredSite, module: Module) -> WeightSpec:
        """That of the weight which the site applies for this module, its own or not."""
        if site.tied_to:
            module = next(each.modules[0] for each in self.sites if each.name == site.tied_to)
        return self.specs[module]

    @property
    def formats(self) -> set[Format]:
        return {spec.format for spec in self.specs.values()}

    @property
    def stage_starts(self) -> list[int]:
        """The layers at which a pipeline's stage may begin."""
        return [layer for layer in range(len(self.blocks)) if layer not in self.bound_layers]

    def check_complete(self) -> None:
        if not self.caches:
            raise UnsupportedError(
                f"No layer of {self._checkpoint.name} has a KV cache, which is not supported. "
                "Check the config's num_hidden_layers and layer_types."
            )
        skipped = tuple(self.unused)
        if strays := [
            name
            for name in self._checkpoint.unexpected()
            if not (name.endswith(_ROPE_BUFFERS + _CACHE_SCALES) or name.startswith(skipped))
        ]:
            raise CheckpointError(
                f"{self._checkpoint.name} has tensors that its config does not account for: "
                f"{abridge(strays)}. Check that config and weights belong together."
            )

    def clear(self) -> None:
        """Empty every slot, which frees the weights."""
        slots: list[Slot[Any]] = [site.slot for site in self.sites]
        slots += [vector.slot for vector in self.vectors] + [slot for _, slot in self.constants]
        for slot in slots:
            with suppress(AttributeError):
                del slot.value

    @cached_property
    def _stored_names(self) -> set[str]:
        """Of tensors, and of the modules that they lie in."""
        names: set[str] = set()
        for name in self._checkpoint.tensors:
            while name and name not in names:
                names.add(name)
                name = name.rpartition(".")[0]
        return names

    def _expect_merged(self, name: str, shape: tuple[int, ...]) -> TensorInfo:
        tensors = self._checkpoint.tensors
        stored = tensors.get(name)
        if stored and stored.shape != shape and any(each.startswith(f"{name}.") for each in tensors):
            raise UnsupportedError(
                f"{self._checkpoint.name} has all experts of {name} quantized as one matrix, which is not "
                "supported. Use the dense checkpoint, and quantize its experts on load."
            )
        # Whichever format claims the parts checks their dtype.
        return self._checkpoint.expect(name, shape, stored.dtype if stored else None)

    def _add(
        self,
        rows: Mapping[Module, Size],
        columns: int | Extent,
        tied_to: str | None = None,
        experts_per_token: int = 1,
        is_summed: bool = True,
    ) -> Apply:
        site = DeclaredSite(
            tuple(rows),
            tuple(rows.values()),
            columns,
            len(self.blocks),
            tied_to,
            experts_per_token,
            is_summed,
        )
        self.sites.append(site)
        if tied_to is None:
            self.specs |= {module: self._claim(module) for module in rows}
        slot = site.slot
        return lambda x, batch: slot.value(x, batch)

    def _claim(self, module: Module) -> WeightSpec:
        with self._host.hooks() as hooks:
            claims: list[WeightSpec] = hooks.engine_load_weight(
                module=module, checkpoint=self._checkpoint, settings=self._settings
            )
        claimants = [self._host.provider("format", claim.format.name) for claim in claims]
        if len(claims) > 1:
            names = sorted(claimant.name for claimant in claimants)
            raise PluginError(
                f"Plugins {' and '.join(map(repr, names))} each claim {module.name}. Keep one: take the "
                "other out of plugins=, or if it is installed, add 'no:NAME' to that list."
            )
        claimants[0].check_available()
        return claims[0]


def _vocabulary(size: int) -> Extent:
    return Dimension("the vocabulary", size).each()
