"""Records the parts that a model declares, and finds the format of each weight."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

from engine.errors import CheckpointError, PluginError, abridge
from engine.plugin import Apply, Checkpoint, Forward, Module, Settings, Slot, TensorInfo, WeightSpec
from engine.plugin.host import PluginHost

# Old exports saved these buffers, which follow from the config.
_HARMLESS_SUFFIXES = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")


@dataclass(frozen=True)
class DeclaredSite:
    modules: tuple[Module, ...]
    biases: tuple[TensorInfo, ...] = ()
    tied_to: str | None = None
    slot: Slot[Apply] = field(default_factory=Slot)


@dataclass(frozen=True)
class DeclaredStage:
    kind: Literal["block", "model"]
    name: str
    forward: Forward
    slot: Slot[Forward] = field(default_factory=Slot)


@dataclass(frozen=True)
class CacheShape:
    num_kv_heads: int
    head_size: int


class Skeleton:
    """The `ModelBuilder`. The model gets empty slots from it, which the load pipeline fills."""

    def __init__(self, checkpoint: Checkpoint, host: PluginHost, settings: Settings) -> None:
        self._checkpoint, self._host, self._settings = checkpoint, host, settings
        self.specs: dict[Module, WeightSpec] = {}
        self.sites: list[DeclaredSite] = []
        self.blocks: list[DeclaredStage] = []
        self.vectors: list[tuple[TensorInfo, Slot[Tensor]]] = []
        self.constants: list[tuple[Tensor, Slot[Tensor]]] = []
        self.caches: list[CacheShape] = []

    def embedding(self, name: str, rows: int, columns: int) -> Apply:
        return self._add(DeclaredSite((Module(name, "embedding", rows, columns),)))

    def linear(self, rows: Mapping[str, int], columns: int, *, bias: bool = False) -> Apply:
        modules = tuple(Module(name, "linear", size, columns) for name, size in rows.items())
        biases = [self._checkpoint.expect(f"{name}.bias", (size,)) for name, size in rows.items() if bias]
        return self._add(DeclaredSite(modules, tuple(biases)))

    def head(self, name: str, rows: int, columns: int, *, tied_to: str | None = None) -> Apply:
        # Fine-tunes untie the head without saying so in the config, so a stored one always counts.
        is_stored = any(tensor.startswith(f"{name}.") for tensor in self._checkpoint.tensors)
        module = Module(name, "head", rows, columns)
        return self._add(DeclaredSite((module,), tied_to=None if is_stored else tied_to))

    def vector(self, name: str, size: int) -> Slot[Tensor]:
        self.vectors.append((self._checkpoint.expect(name, (size,)), Slot()))
        return self.vectors[-1][1]

    def constant(self, tensor: Tensor) -> Slot[Tensor]:
        self.constants.append((tensor, Slot()))
        return self.constants[-1][1]

    def kv_cache(self, num_kv_heads: int, head_size: int) -> int:
        self.caches.append(CacheShape(num_kv_heads, head_size))
        return len(self.caches) - 1

    def block(self, name: str, forward: Forward) -> Forward:
        slot: Slot[Forward] = Slot()
        self.blocks.append(DeclaredStage("block", name, forward, slot))
        return lambda state, batch: slot.value(state, batch)

    def check_complete(self) -> None:
        if unused := [
            name for name in self._checkpoint.unexpected() if not name.endswith(_HARMLESS_SUFFIXES)
        ]:
            raise CheckpointError(
                f"{self._checkpoint.name} has tensors that its config does not account for: "
                f"{abridge(unused)}. Check that config and weights belong together."
            )

    def clear(self) -> None:
        """Empty every slot, which frees the weights."""
        slots: list[Slot[Any]] = [*(site.slot for site in self.sites), *(block.slot for block in self.blocks)]
        slots += [slot for _, slot in self.vectors] + [slot for _, slot in self.constants]
        for slot in slots:
            with suppress(AttributeError):
                del slot.value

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
