"""A GGUF model, seen as a Hugging Face checkpoint."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from engine.plugin import CheckpointError, Index, TensorInfo
from engine_gguf import tokenizer
from engine_gguf.config import find_architecture, make_config, make_generation_config
from engine_gguf.container.header import Header, StoredTensor
from engine_gguf.contents import Config, Contents
from engine_gguf.declarations import GgufFiles
from engine_gguf.dummy import invent
from engine_gguf.hyperparameters import read_hyperparameters
from engine_gguf.names import Names
from engine_gguf.orders import Swap
from engine_gguf.rope import ROPE_TENSORS
from engine_gguf.views import View, views_of, views_of_modules

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MOST_VIEWS = 1 << 17
_ADDING_ONE_TO_NORMS = ("gemma", "gemma2", "gemma3", "qwen35", "qwen35moe")


class GgufCheckpoint(GgufFiles):
    def __init__(self, header: Header) -> None:
        super().__init__(header.files[0].name)
        self._header = header
        architecture = find_architecture(header.metadata, self.name)
        sizes = read_hyperparameters(header.metadata, architecture, self.name)
        self._contents = Contents(
            self.name, architecture, sizes, {each.name: each for each in header.tensors}
        )

    def read_json(self, filename: str) -> dict[str, Any] | None:
        metadata = self._header.metadata
        if filename == "config.json":
            return copy.deepcopy(self._entries) | tokenizer.special_ids(metadata, self.name)
        return make_generation_config(metadata) if filename == "generation_config.json" else None

    def load_tokenizer(self) -> PreTrainedTokenizerBase:
        return tokenizer.load_tokenizer(self._header.metadata, self.name)

    def list_tensors(self) -> dict[str, TensorInfo]:
        return {name: view.info for name, view in self._views.items()}

    def expect(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: torch.dtype | None = None,
        *,
        dummy: Callable[[torch.Tensor], torch.Tensor] | None = None,
    ) -> TensorInfo:
        """Errors also give the name that llama.cpp's tools show."""
        try:
            return super().expect(name, shape, dtype)
        except CheckpointError as error:
            view = self._views.get(name)
            own_name = view.stored.name if view else self._names.name_in_file(name)
            raise CheckpointError(f"{error} In GGUF, that tensor is {own_name}.") from None

    def fetch(self) -> None:
        for file in self._header.files:
            file.fetch()

    def read_part(self, name: str, index: Index, device: torch.device) -> torch.Tensor:
        tensor = self._views[name].read(index).to(device).contiguous()
        return self._restore(name, tensor)

    def column_order(self, name: str) -> Swap | None:
        return view.lasting_column_order if (view := self._views.get(name)) else None

    def _restore(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Undo what the converter has computed ahead."""
        if name.endswith("A_log"):
            return tensor.float().neg().log().to(tensor.dtype)
        if name.endswith("per_expert_scale") and self._is_nvfp4_scale(self._views[name].stored):
            return torch.ones_like(tensor)
        is_norm = name.endswith("norm.weight") and not name.endswith("linear_attn.norm.weight")
        return tensor - 1 if is_norm and self._contents.architecture in _ADDING_ONE_TO_NORMS else tensor

    def _is_nvfp4_scale(self, stored: StoredTensor) -> bool:
        weight = self._contents.tensors.get(f"{stored.name.removesuffix('.scale')}.weight")
        return weight is not None and weight.type_name == "NVFP4"

    def _views_of(self, stored: StoredTensor) -> Iterator[View]:
        if self._contents.sizes.nextn_predict_layers and self._names.is_past_last_layer(stored.name):
            # These layers draft further tokens. Under that name, the model skips them.
            yield View(TensorInfo(f"mtp.{stored.name}.unread", (0,), torch.uint8), stored, stored.offset)
        elif stored.name not in ROPE_TENSORS:
            yield from views_of(stored, self._names)
            # Gemma 4's gains for its experts have been multiplied into the scales of their blocks.
            if self._names.vector(stored.name) and self._is_nvfp4_scale(stored):
                yield from views_of_modules(stored, self._names)

    @cached_property
    def _entries(self) -> Config:
        return make_config(self._contents)

    @cached_property
    def _names(self) -> Names:
        return Names(self._contents.architecture, self._entries)

    @cached_property
    def _views(self) -> dict[str, View]:
        views: dict[str, View] = {}
        for stored in self._header.tensors:
            for view in self._views_of(stored):
                if (other := views.setdefault(view.info.name, view)) is not view:
                    raise CheckpointError(
                        f"{self.name} has {view.info.name} twice, in {other.stored.name} and in "
                        f"{stored.name}. Convert the model again."
                    )
            if len(views) > _MOST_VIEWS:
                raise CheckpointError(
                    f"{self.name} has over {_MOST_VIEWS:,} tensors, counting each expert's. "
                    "Download or convert it again."
                )
        return views


class RandomCheckpoint(GgufCheckpoint):
    """Has a file's shapes and types, with random values that depend only on the tensors' names."""

    def fetch(self) -> None:
        pass

    def read_part(self, name: str, index: Index, device: torch.device) -> torch.Tensor:
        view, generator = self._views[name], torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        tensor = invent(view.info, view.stored.type_name, self.config, generator)
        return tensor[index].clone(memory_format=torch.contiguous_format)
