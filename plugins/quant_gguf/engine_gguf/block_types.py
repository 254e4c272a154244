"""ggml's quantized types, each with the package whose kernels serve it."""

import importlib
from dataclasses import dataclass
from functools import cache, cached_property
from types import ModuleType
from typing import Any, cast

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from engine_gguf.grids import layout as grids
from engine_gguf.scaled import layout as scaled


@dataclass(frozen=True)
class BlockType:
    name: str
    package: str
    """It has the modules `layout`, `repack`, `reference`, `cpu` and `gpu`."""
    columns: int
    """Of a block in a file."""
    stored_bytes: int

    def module(self, name: str) -> ModuleType:
        return _import(f"engine_gguf.{self.package}.{name}")

    def layout(self, rows: int, columns: int) -> Any:
        layouts = self.module("layout")
        return layouts.Layout(layouts.SCHEMES[self.name], rows, columns)

    def repack(self, stored: Tensor) -> dict[str, Tensor]:
        return cast(dict[str, Tensor], self.module("repack").repack(self.name, stored))

    @cached_property
    def repacked_bytes(self) -> int:
        block = torch.zeros((1, self.stored_bytes), dtype=torch.uint8, device="cpu")
        return sum(tensor.nbytes for tensor in self.repack(block).values())


_import = cache(importlib.import_module)
BLOCK_TYPES = {
    name: BlockType(name, package, *GGML_QUANT_SIZES[GGMLQuantizationType[name]])
    for package, schemes in (("scaled", scaled.SCHEMES), ("grids", grids.SCHEMES))
    for name in schemes
}
