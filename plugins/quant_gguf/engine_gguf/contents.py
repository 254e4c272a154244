"""What a file says about its model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from engine.plugin import CheckpointError
from engine_gguf.container.header import StoredTensor
from engine_gguf.hyperparameters import Hyperparameters

Config: TypeAlias = dict[str, Any]
"""Of a Hugging Face config."""


@dataclass(frozen=True)
class Contents:
    name: str
    architecture: str
    sizes: Hyperparameters
    tensors: Mapping[str, StoredTensor]

    def has(self, *endings: str) -> bool:
        return any(name.endswith(endings) for name in self.tensors)

    def require(self, name: str) -> StoredTensor:
        if name not in self.tensors:
            raise CheckpointError(f"{self.name} has no tensor {name}. Download or convert the model again.")
        return self.tensors[name]
