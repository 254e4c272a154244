"""The plugin's options and its feature."""

from typing import Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from engine.plugin import Feature, Options, traits
from engine.plugin.options import Text

USUAL_RANK, HIGHEST_RANK = 16, 256
ARGUMENT = "lora_request"


class LoraOptions(Options):
    enable_lora: bool = False
    """Let requests choose LoRA adapters."""
    lora: Text | None = None
    """An adapter for every request that names none: a folder, a GGUF file or a hub name. Enables LoRA."""
    max_loras: PositiveInt = 1
    """The most adapters on the device, and so in one step."""
    max_lora_rank: int | None = Field(None, ge=1, le=HIGHEST_RANK)
    """The highest rank that there is room for. Unset, 16, or the rank of `lora` if that is higher."""
    max_cpu_loras: PositiveInt | None = None
    """The most adapters in host memory. Unset, max_loras."""
    max_lora_heads: NonNegativeInt = 0
    """The most saved heads of adapters on a GPU. Any other is copied there at every step."""

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        if self.max_cpu_loras and self.max_cpu_loras < self.max_loras:
            raise ValueError(
                f"max_cpu_loras={self.max_cpu_loras} should be at least max_loras={self.max_loras}"
            )
        return self


LORA = Feature(
    name="lora",
    traits=frozenset({traits.GRAPH_SAFE, traits.REPLAY_SAFE, traits.PREFIX_SAFE, *traits.PARALLEL}),
    wanted=lambda settings: settings[LoraOptions].enable_lora or bool(settings[LoraOptions].lora),
    way_out="leave enable_lora and lora unset",
)
