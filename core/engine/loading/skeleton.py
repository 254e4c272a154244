"""Records the parts that a model declares, and finds the format of each weight."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from engine.errors import CheckpointError, PluginError, abridge
from engine.loading.paging import CacheShape, DeclaredCache
from engine.plugin import Apply, Checkpoint, Forward, Module, Settings, Slot, TensorInfo, WeightSpec
from engine.plugin.host import PluginHost
from engine.plugin.sites import SiteKind

# Old exports saved these buffers, which follow from the config.
_HARMLESS_SUFFIXES = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")


@dataclass(frozen=True)
class DeclaredSite:
    modules: tuple[Module, ...]
    biases: tuple[TensorInfo, ...] = ()
    tied_to: str | None = None
    experts_per_token: int = 1
    slot: Slot[Apply] = field(default_factory=Slot)

    @property
    def kind(self) -> SiteKind:
        return self.modules[0].kind if self.modules[0].expert is None else "grouped"


class DeclaredVector(NamedTuple):
    info: TensorInfo
    plus: float
    slot: Slot[Tensor]


@dataclass(frozen=True)
class DeclaredStage:
    kind: Literal["block", "model"]
    name: str
    forward: Forward
    slot: Slot[Forward] = field(default_factory=Slot)


class Skeleton:
    """The `ModelBuilder`. The model gets empty slots from it, which the load pipeline fills."""

    def __init__(
        self, checkpoint: Checkpoint, host: PluginHost, settings: Settings, dtype: torch.dtype
    ) -> None:
        self.dtype = dtype
        self._checkpoint, self._host, self._settings = checkpoint, host, settings
        self.specs: dict[Module, WeightSpec] = {}
        self.sites: list[DeclaredSite] = []
        self.blocks: list[DeclaredStage] = []
        self.vectors: list[DeclaredVector] = []
        self.constants: list[tuple[Tensor, Slot[Tensor]]] = []
        self.caches: list[DeclaredCache] = []
        self.skipped: list[str] = []

    def has(self, name: str) -> bool:
        return name in self._stored_names

    def skip(self, name: str) -> None:
        if self.has(name):
            self.skipped.append(name)

    def embedding(self, name: str, rows: int, columns: int, *, tied_to: str | None = None) -> Apply:
        if tied_to and self.has(tied_to) and not self.has(name):
            head = self._checkpoint.expect(f"{tied_to}.weight", (rows, columns))
            self._checkpoint.carve(head, (), f"{name}.weight")
            self._stored_names.remove(tied_to)
        return self._add(DeclaredSite((Module(name, "embedding", rows, columns),)))

    def linear(self, rows: Mapping[str, int], columns: int, *, bias: bool = False) -> Apply:
        modules = tuple(Module(name, "linear", size, columns, has_bias=bias) for name, size in rows.items())
        biases = [self._checkpoint.expect(f"{name}.bias", (size,)) for name, size in rows.items() if bias]
        return self._add(DeclaredSite(modules, tuple(biases)))

    def router(self, name: str, num_experts: int, columns: int) -> Apply:
        return self._add(DeclaredSite((Module(name, "router", num_experts, columns),)))

    def experts(
        self,
        name: str,
        count: int,
        rows: Mapping[str, int],
        columns: int,
        *,
        per_token: int,
        merged: str | None = None,
    ) -> Apply:
        source = merged and self._checkpoint.expect(merged, (count, sum(rows.values()), columns))
        modules = []
        for expert in range(count):
            end = 0
            for projection, size in rows.items():
                modules.append(Module(f"{name}.{expert}.{projection}", "linear", size, columns, expert))
                end += size
                # Formats then meet one spelling only.
                if source:
                    self._checkpoint.carve(
                        source, (expert, slice(end - size, end)), f"{modules[-1].name}.weight"
                    )
        return self._add(DeclaredSite(tuple(modules), experts_per_token=per_token))

    def head(self, name: str, rows: int, columns: int, *, tied_to: str | None = None) -> Apply:
        # Fine-tunes untie the head without saying so in the config, so a stored one always counts.
        module = Module(name, "head", rows, columns)
        return self._add(DeclaredSite((module,), tied_to=None if self.has(name) else tied_to))

    def vector(self, name: str, size: int, *, plus: float = 0.0) -> Slot[Tensor]:
        self.vectors.append(DeclaredVector(self._checkpoint.expect(name, (size,)), plus, Slot()))
        return self.vectors[-1].slot

    def constant(self, tensor: Tensor) -> Slot[Tensor]:
        self.constants.append((tensor, Slot()))
        return self.constants[-1][1]

    def kv_cache(
        self, num_kv_heads: int, head_size: int, *, window: int | None = None, stale_after: int | None = None
    ) -> int:
        self.caches.append(DeclaredCache(CacheShape(num_kv_heads, head_size), window, stale_after))
        return len(self.caches) - 1

    def block(self, name: str, forward: Forward) -> Forward:
        slot: Slot[Forward] = Slot()
        self.blocks.append(DeclaredStage("block", name, forward, slot))
        return lambda state, batch: slot.value(state, batch)

    def check_complete(self) -> None:
        skipped = tuple(f"{name}." for name in self.skipped)
        if unused := [
            name
            for name in self._checkpoint.unexpected()
            if not (name.endswith(_HARMLESS_SUFFIXES) or name.startswith(skipped))
        ]:
            raise CheckpointError(
                f"{self._checkpoint.name} has tensors that its config does not account for: "
                f"{abridge(unused)}. Check that config and weights belong together."
            )

    def clear(self) -> None:
        """Empty every slot, which frees the weights."""
        slots: list[Slot[Any]] = [*(site.slot for site in self.sites), *(block.slot for block in self.blocks)]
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

    def _add(self, site: DeclaredSite) -> Apply:
        self.sites.append(site)
        if site.tied_to is None:
            self.specs |= {module: self._claim(module) for module in site.modules}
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
