"""The entries of a compressed-tensors config, and which of its groups a module belongs to."""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from engine.plugin import Format, Module, QuantizationConfig, traits
from engine.plugin.options import AnyCase
from engine.plugin.quantization import Unset, compile_pattern, names_of
from engine_compressed_tensors.schemes import PRESETS, Entries, Grid, Scheme, Storage

COMPRESSED_TENSORS = Format(
    name="compressed-tensors",
    aliases=("compressed_tensors",),
    traits=traits.TUNED,
)
_PATTERN = "re:"


class Targets:
    """Names of modules, regular expressions, and names of classes: the first kind that matches counts."""

    def __init__(self, targets: Iterable[str]) -> None:
        self._plain = set(targets)
        self._patterns: list[tuple[str, re.Pattern[str]]] = [
            (each, compile_pattern(each.removeprefix(_PATTERN)))
            for each in sorted(self._plain)
            if each.startswith(_PATTERN)
        ]

    def match(self, module: Module) -> str | None:
        names, class_name = names_of(module), "Embedding" if module.kind == "embedding" else "Linear"
        return (
            next((name for name in names if name in self._plain), None)
            or next((each for each, pattern in self._patterns if any(map(pattern.match, names))), None)
            or (class_name if class_name in self._plain else None)
        )


class Sparsity(Entries):
    format: Annotated[Literal["dense"], AnyCase] = "dense"


def _expand_presets(groups: object) -> object:
    if not isinstance(groups, dict):
        return groups
    presets = {name: targets for name, targets in groups.items() if isinstance(targets, list)}
    if unknown := [name for name in presets if name.upper() not in PRESETS]:
        raise ValueError(f"{unknown[0]} should be spelled out, or be one of {', '.join(PRESETS)}")
    return groups | {
        name: {"targets": each, "weights": PRESETS[name.upper()]} for name, each in presets.items()
    }


class Placing(Entries):
    location: Literal["weight_input", "weight_output"]
    """A transform there is part of the stored weights. Anywhere else it would have to be computed."""


class Transform(Entries):
    apply: tuple[Placing, ...] = ()


class Transforms(Entries):
    config_groups: dict[str, Transform] = Field(default_factory=dict)


class CompressedTensorsConfig(QuantizationConfig):
    weight_format = COMPRESSED_TENSORS
    tensor_names = ("weight_packed", "weight_scale")
    way_out = "Use an export in W4A16, W8A16, W8A8 or FP8, saved compressed, and neither sparse nor rotated."

    format: Storage = "pack-quantized"
    config_groups: Annotated[dict[str, Scheme], BeforeValidator(_expand_presets)] = Field(
        default={"W4A16": ["Linear"]}, validate_default=True
    )
    ignore: tuple[str, ...] = ("lm_head",)
    sparsity_config: Sparsity | None = None
    transform_config: Transforms | None = None
    moe_sparsity_config: Unset = None

    @field_validator("config_groups")
    @classmethod
    def _require_weights(cls, groups: dict[str, Scheme]) -> dict[str, Scheme]:
        if not any(scheme.weights for scheme in groups.values()):
            raise ValueError("should have a group that quantizes weights")
        return groups

    @model_validator(mode="after")
    def _compile_patterns(self) -> Self:
        _ = self._targets, self._ignored
        return self

    def converts(self, module: Module) -> bool:
        # The library leaves most routers alone, since they are not linear layers to it.
        return (
            module.kind != "router" and bool(self._grid_by_name(module)) and not self._ignored.match(module)
        )

    def grids_for(self, module: Module) -> list[Grid]:
        """The one of its group, and then all others: their targets may know it by a name that we do not."""
        grids = [self._grid_by_name(module), *(scheme.weights for scheme in self.config_groups.values())]
        return [grid for grid in grids if grid]

    def _grid_by_name(self, module: Module) -> Grid | None:
        return self._grids[target] if (target := self._targets.match(module)) else None

    @cached_property
    def _grids(self) -> dict[str, Grid | None]:
        return {target: scheme.weights for scheme in self.config_groups.values() for target in scheme.targets}

    @cached_property
    def _targets(self) -> Targets:
        return Targets(self._grids)

    @cached_property
    def _ignored(self) -> Targets:
        return Targets(self.ignore)
