"""How one group of modules is quantized. What it says of activations is not read: they stay as they are."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, PositiveInt, model_validator

from engine.plugin.options import AnyCase
from engine.plugin.quantization import GroupSize, Unset

Storage = Annotated[
    Literal["pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"],
    AnyCase,
]
_W4A16 = {"num_bits": 4, "group_size": 128}
_FP8 = {"type": "float"}
PRESETS: dict[str, dict[str, Any]] = {
    "W4A16": _W4A16,
    "W4A16_ASYM": _W4A16 | {"symmetric": False},
    "W8A16": {"group_size": 128},
    "W8A8": {"strategy": "channel"},
    "FP8": _FP8,
    "FP8_DYNAMIC": _FP8 | {"strategy": "channel"},
    "FP8_BLOCK": _FP8 | {"strategy": "block", "block_structure": (128, 128)},
}
"""The weights of groups that give only their name and their targets."""


def _split_sizes(sizes: object) -> object:
    return sizes.split("x") if isinstance(sizes, str) else sizes


class Entries(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, entries: object) -> object:
        if not isinstance(entries, dict):
            return entries
        return {name: each for name, each in entries.items() if each is not None}


class Grid(Entries):
    """The values that weights take, and which of them share a scale."""

    type: Annotated[Literal["int", "float"], AnyCase] = "int"
    num_bits: Literal[2, 3, 4, 8] = 8
    symmetric: bool = True
    strategy: Annotated[Literal["tensor", "channel", "group", "block"] | None, AnyCase] = None
    group_size: GroupSize = -1
    block_structure: Annotated[tuple[PositiveInt, PositiveInt] | None, BeforeValidator(_split_sizes)] = None
    actorder: Annotated[Literal["weight", "static", "group", "dynamic", True, False], AnyCase] = False
    dynamic: Unset = None

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.type == "float" and (self.num_bits != 8 or not self.symmetric or self.is_shuffled):
            raise ValueError("floats should have 8 bits, be symmetric, and keep their order")
        if self.strategy == "block" and (self.type != "float" or not self.block_structure):
            raise ValueError("blocks should be of floats, and have a block_structure")
        if self.strategy == "group" and self.group_size < 0:
            raise ValueError("groups should have a group_size")
        return self

    @property
    def is_shuffled(self) -> bool:
        return self.group_size > 0 and self.actorder in ("group", "dynamic", True)

    @property
    def block(self) -> tuple[int, int]:
        """The rows and columns that share a scale. -1 stands for all."""
        if self.strategy == "block" and self.block_structure:
            return self.block_structure
        is_whole = self.strategy == "tensor" or not {"strategy", "group_size"} & self.model_fields_set
        return (-1, -1) if is_whole else (1, self.group_size)


class Scheme(Entries):
    targets: tuple[str, ...]
    weights: Grid | None = None
    format: Storage | None = None
