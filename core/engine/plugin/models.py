"""What an architecture implements. One definition serves every format and placement."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

from engine.plugin.batch import Batch
from engine.plugin.capabilities import Component, Kind
from engine.plugin.sites import Apply, Forward

if TYPE_CHECKING:
    import torch
    from torch import Tensor
    from transformers import PreTrainedConfig

T = TypeVar("T")


class Slot(Generic[T]):
    """A part that a model declares while it is planned, and that is filled when it is loaded."""

    __slots__ = ("value",)
    value: T


class ModelBuilder(Protocol):
    """A model declares its parts here, by their Hugging Face names. No weight is read until later."""

    dtype: torch.dtype
    """Of dense weights and of the KV cache."""

    def has(self, name: str) -> bool:
        """Whether the checkpoint holds this tensor, or any in this module: for telling spellings apart."""

    def skip(self, name: str) -> None:
        """Leave unread the tensors of a module that text has no use for, such as a vision tower."""

    def embedding(self, name: str, rows: int, columns: int, *, tied_to: str | None = None) -> Apply:
        """A checkpoint may hold it under the name of the head that it is tied to."""

    def linear(self, rows: Mapping[str, int], columns: int, *, bias: bool = False) -> Apply:
        """Modules that share an input, each with its number of rows. Their outputs lie side by side."""

    def router(self, name: str, num_experts: int, columns: int) -> Apply: ...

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
        """A grouped site of the modules `{name}.{expert}.{projection}`, for each projection in `rows`.

        `merged` names a tensor `[experts, all rows, columns]` that the checkpoint holds in their place.
        """

    def head(self, name: str, rows: int, columns: int, *, tied_to: str | None = None) -> Apply: ...

    def vector(self, name: str, size: int, *, plus: float = 0.0) -> Slot[Tensor]:
        """A small tensor, such as a norm's weight, in float32 and with `plus` added."""

    def constant(self, tensor: Tensor) -> Slot[Tensor]:
        """A tensor computed from the config, moved to the device."""

    def kv_cache(
        self, num_kv_heads: int, head_size: int, *, window: int | None = None, stale_after: int | None = None
    ) -> int:
        """A paged cache for one layer, as its index in `Batch.caches`.

        It keeps only what attention with this `window` reads. If all keys change once a sequence is longer
        than `stale_after`, the sequence is computed again at that point.
        """

    def block(self, name: str, forward: Forward) -> Forward:
        """Open a block's forward to wrappers. Its sites are those whose modules lie under `name`."""


class Model(Protocol):
    vocab_size: int
    max_positions: int

    def forward(self, token_ids: Tensor, batch: Batch) -> Tensor:
        """The final hidden state of every token."""

    def logits(self, hidden: Tensor, batch: Batch) -> Tensor: ...


@dataclass(frozen=True, kw_only=True)
class Architecture(Component):
    """An entry of the model registry. Its name is the `model_type` of the configs that it serves."""

    kind: Kind = "model"
    class_names: tuple[str, ...]
    """What such a config may list under `architectures`."""
    overflows_float16: bool = False
    """If so, `dtype="auto"` takes bfloat16 wherever the device has it."""
    spellings: tuple[tuple[str, str], ...] = ()
    """Where its checkpoints name modules differently: regular expressions, each with its replacement."""
    unused_parts: tuple[str, ...] = ()
    """The usual names of modules that text never passes through, such as a vision tower."""
    build: Callable[[PreTrainedConfig, ModelBuilder], Model]

    def usual_name(self, name: str) -> str:
        for pattern, replacement in self.spellings:
            name = re.sub(pattern, replacement, name)
        return name

    def never_uses(self, name: str) -> bool:
        return self.usual_name(name).startswith(tuple(f"{part}." for part in self.unused_parts))
