"""A model's files, however they are stored."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from engine.errors import CheckpointError

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Checkpoint(ABC):
    """Opening one reads headers only. Tensors go by their Hugging Face names."""

    def __init__(self, name: str, config: PreTrainedConfig, tensors: Mapping[str, TensorInfo]) -> None:
        self.name = name
        self.config = config
        self.tensors = tensors
        self._expected: set[str] = set()

    def expect(self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> TensorInfo:
        """Check that a tensor is there, and count it as used. No dtype means floats of 16 bits or more."""
        if (info := self.tensors.get(name)) is None:
            raise CheckpointError(f"{self.name} has no tensor {name}. Download or export the model again.")
        is_plain_float = info.dtype.is_floating_point and info.dtype.itemsize >= 2
        if info.shape != shape or not (info.dtype == dtype if dtype else is_plain_float):
            raise CheckpointError(
                f"Tensor {name} of {self.name} is {list(info.shape)} of {info.dtype}, but its config calls "
                f"for {list(shape)} of {dtype or 'floats'}. Check that config and weights belong together."
            )
        self._expected.add(name)
        return info

    def unexpected(self) -> list[str]:
        """The tensors that nothing has asked for."""
        return sorted(self.tensors.keys() - self._expected)

    def fetch(self) -> None:  # noqa: B027
        """Download the weights, once the plan has been accepted."""

    @abstractmethod
    def read(self, name: str, device: torch.device) -> torch.Tensor:
        """A tensor as stored, in memory of its own."""

    @abstractmethod
    def read_json(self, filename: str) -> dict[str, Any] | None:
        """A file that travels with the weights, such as generation_config.json, if there is one."""

    @abstractmethod
    def load_tokenizer(self) -> PreTrainedTokenizerBase: ...
