"""Low-rank adapters: how a request names one, and what a plugin that reads their files returns."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from engine.plugin.weights import Module

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class LoRARequest:
    lora_name: str
    """The caller's own label. The engine does not read it."""
    lora_int_id: int
    """Positive. A path is read again when it comes with a new id."""
    lora_path: str | os.PathLike[str]
    """A folder, a file, or a name on the Hugging Face hub."""


@dataclass(frozen=True)
class LowRankUpdate:
    """Adds `scale * (up @ down @ x + bias)` to a module's output, in Hugging Face order.

    Tensors are on the host. An embedding's `x` is a token, one-hot.
    """

    down: Tensor
    """`[rank, inputs]`. Modules that were trained as one matrix hold the same object."""
    up: Tensor
    """`[outputs, rank]`."""
    scale: float
    bias: Tensor | None = None
    magnitudes: Tensor | None = None
    """DoRA's: the length to which each output's updated weights are scaled."""


@dataclass(frozen=True)
class Adapter:
    updates: Mapping[Module, LowRankUpdate]
    replacements: Mapping[Module, Tensor] = field(default_factory=dict)
    """Whole matrices for the embedding or the head, to which any update is then added."""
