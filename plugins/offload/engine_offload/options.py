"""The plugin's options and its feature."""

from contextlib import suppress
from typing import Annotated, Literal

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, field_validator

from engine.plugin import Feature, Options, Requirement, traits

GIB = 2**30


class OffloadOptions(Options):
    cpu_offload_gb: Annotated[float, Field(ge=0)] | Literal["auto"] = 0
    """GiB of weights that each rank keeps in host memory, or auto for just enough to fit."""
    expert_cache_gb: float = Field(0, ge=0)
    """GiB of the device that cache offloaded experts. It is at least what one layer's experts take."""

    @field_validator("cpu_offload_gb", mode="wrap")
    @classmethod
    def _name_both_kinds(cls, value: object, parse: ValidatorFunctionWrapHandler) -> object:
        # True would count as 1 GiB.
        if value is not True:
            with suppress(ValidationError):
                return parse(value.lower() if isinstance(value, str) else value)
        raise ValueError("should be a number of GiB from 0 up, such as 8.5, or 'auto'")


OFFLOAD = Feature(
    name="offload",
    traits=frozenset(
        {traits.GRAPH_SAFE, traits.PLACES_WEIGHTS, traits.PREFIX_SAFE, traits.REPLAY_SAFE, *traits.PARALLEL}
    ),
    requires=(Requirement(traits.RELOCATABLE, ("format",), "weights take turns in the device's memory"),),
    wanted=lambda settings: bool(settings[OffloadOptions].cpu_offload_gb),
    way_out="set cpu_offload_gb=0",
)
