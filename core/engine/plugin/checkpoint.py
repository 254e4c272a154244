"""A model's files, however they are stored."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

from engine.errors import CheckpointError, abridge

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

Index: TypeAlias = tuple[int | slice, ...]
_NAME_THE_FORMAT = (
    "that the plugin for its format is installed, "
    "and that the config has a quantization_config with a quant_method that covers its module."
)


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Checkpoint(ABC):
    """Planning reads its headers only. Tensors go by their Hugging Face names.

    Internal, and free to change: `has_packed_tensors` and `unexpected`.
    """

    config: PreTrainedConfig
    """The core makes it from `read_json("config.json")`, the plugins' amendments and `hf_overrides`."""
    commit: str | None = None
    """On the hub. Workers are given it as their `revision`, so that a restart finds the same weights."""
    is_dummy = False
    """If so it lists no tensor at first, and invents each one that is expected."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._sources: dict[str, tuple[str, Index]] = {}
        self._expected: set[str] = set()

    @cached_property
    def tensors(self) -> Mapping[str, TensorInfo]:
        """Listed on first use, so that a config is refused before any request for headers."""
        return self._listing

    @cached_property
    def _listing(self) -> dict[str, TensorInfo]:
        return self.list_tensors()

    @cached_property
    def last_names(self) -> frozenset[str]:
        """What follows the last dot in the tensors' names, such as `weight`."""
        return frozenset(name.rpartition(".")[2] for name in self.tensors)

    @cached_property
    def has_packed_tensors(self) -> bool:
        """Whether any could hold a quantized weight's codes. Dense models keep only masks and positions."""
        import torch

        dtypes = {info.dtype for info in self.tensors.values()} - {torch.bool, torch.int64}
        return any(dtype.itemsize == 1 or not dtype.is_floating_point for dtype in dtypes)

    def expect(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: torch.dtype | None = None,
        *,
        dummy: Callable[[torch.Tensor], torch.Tensor] | None = None,
    ) -> TensorInfo:
        """Check that a tensor is there, and count it as used. No dtype means floats of 16 bits or more.

        A dummy checkpoint invents random bits, or floats within 0.03 of zero. Where those will not do,
        `dummy` turns them into values that will.
        """
        if (info := self.tensors.get(name)) is None:
            raise CheckpointError(f"{self.name} has no tensor {name}. {self._advise_on_missing(name)}")
        is_plain_float = info.dtype.is_floating_point and info.dtype.itemsize >= 2
        if info.shape != shape or not (info.dtype == dtype if dtype else is_plain_float):
            fix = "Check that config and weights belong together."
            if not (dtype or is_plain_float) and name.endswith(".weight"):
                fix = f"Check that its scales are there, {_NAME_THE_FORMAT}"
            raise CheckpointError(
                f"Tensor {name} of {self.name} is {list(info.shape)} of {info.dtype}, but its config calls "
                f"for {list(shape)} of {dtype or 'floats of 16 bits or more'}. {fix}"
            )
        self._expected.add(name)
        return info

    def match_axes(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        """`shape`, or the tensor's own if they differ only in axes of one, as writers of scales do."""
        stored = self.tensors.get(name)
        if stored and [size for size in stored.shape if size != 1] == [size for size in shape if size != 1]:
            return stored.shape
        return shape

    def carve(self, source: TensorInfo, index: Index, name: str) -> None:
        """Offer `source[index]` as a tensor of its own. Each slice has a start, and no step."""
        sliced = [
            len(range(size)[i]) for size, i in zip(source.shape, index, strict=False) if isinstance(i, slice)
        ]
        if name in self.tensors:
            raise CheckpointError(f"{self.name} has {name} twice, also within {source.name}. Remove one.")
        self._listing[name] = TensorInfo(name, (*sliced, *source.shape[len(index) :]), source.dtype)
        self._sources[name] = source.name, index

    def origin(self, name: str) -> tuple[str, Index]:
        """The tensor in the files that this one is, or was carved from; and where in that it lies."""
        return self._sources.get(name, (name, ()))

    def unexpected(self) -> list[str]:
        """The tensors that nothing has asked for."""
        return sorted(self.tensors.keys() - self._expected)

    def read(self, name: str, device: torch.device, *ranges: range) -> torch.Tensor:
        """A tensor as stored, or these ranges of its first axes; contiguous, and in memory of its own."""
        source, carved = self.origin(name)
        wanted, index = list(ranges), list(carved)
        for axis, outer in enumerate(carved):
            if wanted and isinstance(outer, slice):
                inner = wanted.pop(0)
                index[axis] = slice(outer.start + inner.start, outer.start + inner.stop)
        return self.read_part(source, (*index, *(slice(each.start, each.stop) for each in wanted)), device)

    def fetch(self) -> None:  # noqa: B027
        """Download the weights, once the plan has been accepted."""

    def close(self) -> None:  # noqa: B027
        """Let go of any open file, once the weights have been read."""

    def _advise_on_missing(self, name: str) -> str:
        module, _, part = name.rpartition(".")
        others = [
            each for each in self.unexpected() if each.startswith(f"{module}.") and each != f"{module}.bias"
        ]
        if part != "weight" or not others:
            return "Download or export the model again."
        return f"In its place it has {abridge(others)}, which no plugin reads. Check {_NAME_THE_FORMAT}"

    @abstractmethod
    def list_tensors(self) -> dict[str, TensorInfo]:
        """Those in the files, by name. The dict is kept, and what is carved is added to it."""

    @abstractmethod
    def read_part(self, name: str, index: Index, device: torch.device) -> torch.Tensor:
        """`tensor[index]` of a tensor in the files, contiguous and in memory of its own."""

    @abstractmethod
    def read_json(self, filename: str) -> dict[str, Any] | None:
        """A file that travels with the weights, such as config.json, if there is one."""

    @abstractmethod
    def load_tokenizer(self) -> PreTrainedTokenizerBase: ...
