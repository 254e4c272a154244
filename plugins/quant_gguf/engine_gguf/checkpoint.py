"""A GGUF model, seen as a Hugging Face checkpoint."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from engine.plugin import CheckpointError, Index, TensorInfo
from engine_gguf import tokenizer
from engine_gguf.config import find_architecture, make_config, make_generation_config
from engine_gguf.container.header import Header
from engine_gguf.contents import Contents
from engine_gguf.declarations import GgufFiles
from engine_gguf.dummy import invent
from engine_gguf.hyperparameters import Hyperparameters
from engine_gguf.names import Counts, Names
from engine_gguf.rope import ROPE_TENSORS
from engine_gguf.views import View, views_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MOST_VIEWS = 1 << 17


class GgufCheckpoint(GgufFiles):
    def __init__(self, header: Header) -> None:
        super().__init__(header.files[0].name)
        self._header = header
        architecture = find_architecture(header.metadata, self.name)
        sizes = Hyperparameters.read(header.metadata, architecture, self.name)
        self._contents = Contents(
            self.name, architecture, sizes, {each.name: each for each in header.tensors}
        )
        self._names = Names(
            architecture, Counts(sizes.attention__head_count, sizes.kv_heads, sizes.expert_count)
        )

    def read_json(self, filename: str) -> dict[str, Any] | None:
        metadata = self._header.metadata
        if filename == "config.json":
            return make_config(self._contents) | tokenizer.special_ids(metadata, self.name)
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
            module, _, last = name.rpartition(".")
            view = self._views.get(name)
            own_name = view.stored.name if view else f"{self._names.stem_of(module)}.{last}"
            raise CheckpointError(f"{error} In GGUF, that tensor is {own_name}.") from None

    def fetch(self) -> None:
        for file in self._header.files:
            file.fetch()

    def read_part(self, name: str, index: Index, device: torch.device) -> torch.Tensor:
        tensor = self._views[name].read(index).to(device).contiguous()
        # llama.cpp's converter has added the one that Gemma's code adds.
        has_one_added = self._contents.architecture.startswith("gemma") and name.endswith("norm.weight")
        return tensor - 1 if has_one_added else tensor

    @cached_property
    def _views(self) -> dict[str, View]:
        views: dict[str, View] = {}
        for stored in self._header.tensors:
            for view in views_of(stored, self._names) if stored.name not in ROPE_TENSORS else ():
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
