"""What an architecture implements. One definition serves every format, placement and parallel layout."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

from engine.plugin.batch import Batch
from engine.plugin.capabilities import Component, Kind
from engine.plugin.dimensions import Extent, Size
from engine.plugin.sites import Apply, Forward, State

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
    """A model declares its parts here, by their Hugging Face names. No weight is read until later.

    Sizes are those of the whole model. Where one is an `Extent`, a rank gets only its share of the features.
    The core cuts the vocabulary, and hands every rank whole embeddings and logits.
    """

    dtype: torch.dtype
    """Of dense weights."""

    def has(self, name: str) -> bool:
        """Whether the checkpoint holds this tensor, or any in this module: for telling spellings apart."""

    def skip(self, name: str, *, quietly: bool = False) -> None:
        """Leave unread the tensors of a module that text has no use for, such as a vision tower.

        That is logged, unless it is done `quietly`.
        """

    def embedding(self, name: str, rows: int, columns: int, *, tied_to: str | None = None) -> Apply:
        """A checkpoint may hold it under the name of the head that it is tied to."""

    def linear(
        self, rows: Mapping[str, Size], columns: int | Extent, *, bias: bool = False, summed: bool = True
    ) -> Apply:
        """Modules that share an input, each with its rows. Their outputs lie side by side.

        If the columns are cut, the ranks' outputs are summed, unless the caller does that later.
        """

    def router(self, name: str, num_experts: int, columns: int) -> Apply: ...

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
        """A grouped site of the modules `{name}.{expert}.{projection}`, for each projection in `rows`.

        `merged` names a tensor `[experts, all rows, columns]` that the checkpoint holds in their place.
        If the columns are cut, the caller passes its result through `batch.peers.sum`, once it is mixed.
        """

    def head(self, name: str, rows: int, columns: int, *, tied_to: str | None = None) -> Apply: ...

    def vector(
        self, name: str, size: Size, *inner: int, plus: float = 0.0, times: float = 1.0
    ) -> Slot[Tensor]:
        """A small `[size, *inner]` tensor, such as a norm's weight, as float32 `(stored + plus) * times`."""

    def constant(self, tensor: Tensor) -> Slot[Tensor]:
        """A tensor computed from the config, moved to the device."""

    def kv_cache(
        self,
        heads: int | Extent,
        head_size: int,
        *,
        window: int | None = None,
        stale_after: int | None = None,
    ) -> int:
        """A paged cache for one layer, as its key in `Batch.caches`.

        It keeps only what attention with this `window` reads. If all keys change once a sequence is longer
        than `stale_after`, the sequence is computed again at that point.
        """

    def share_kv_cache(self, index: int) -> None:
        """The layer being declared reads this cache of an earlier one, so no pipeline may part the two."""

    def state(self, *shapes: tuple[Size, ...]) -> int:
        """Float32 tensors that one layer keeps for each sequence, as their key in `Batch.states`.

        They are never rewound. A prefix is reused from a snapshot, which the core arranges.
        """

    def block(self, name: str, forward: Forward) -> None:
        """Add the next layer. It has the weights under `name`, and the caches declared since the last one."""


class Model(Protocol):
    """What comes before and after the blocks. The core runs those, so that a pipeline can divide them."""

    vocab_size: int
    max_positions: int
    state_widths: tuple[int, ...]
    """Of the `[tokens, width]` tensors that pass from block to block."""

    def enter(self, token_ids: Tensor, batch: Batch) -> State:
        """What the first block takes."""

    def leave(self, state: State, batch: Batch) -> Tensor:
        """The final hidden state of every token, from what the last block gave."""

    def logits(self, hidden: Tensor, batch: Batch) -> Tensor: ...


@dataclass(frozen=True, kw_only=True)
class Architecture(Component):
    """An entry of the model registry. Its name is the `model_type` of the configs that it serves."""

    kind: Kind = "model"
    class_names: tuple[str, ...]
    """What such a config may list under `architectures`."""
    other_names: tuple[str, ...] = ()
    """Other model types that it serves, such as that of a multimodal model's text part."""
    overflows_float16: bool = False
    """If so, `dtype="auto"` takes bfloat16 wherever the device has it."""
    spellings: tuple[tuple[str, str], ...] = ()
    """Where its checkpoints name modules differently: regular expressions, each with its replacement."""
    build: Callable[[PreTrainedConfig, ModelBuilder], Model]

    def usual_name(self, name: str) -> str:
        for pattern, replacement in self.spellings:
            name = re.sub(pattern, replacement, name)
        return name
