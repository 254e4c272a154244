"""What the hooks need before they know that a model is theirs. None of it needs the `gguf` package."""

from abc import abstractmethod
from typing import TYPE_CHECKING

from engine.plugin import Checkpoint, Format, Module, QuantizationConfig, traits

if TYPE_CHECKING:
    from engine_gguf.orders import Swap

GGUF = Format(
    name="gguf",
    traits=traits.TUNED,
)
BLOCKS_PREFIX = "ggml_"
"""A checkpoint lists a module's blocks as bytes, under a name that tells their type: `lm_head.ggml_Q6_K`."""


class GgufFiles(Checkpoint):
    """The base of the plugin's checkpoints."""

    @abstractmethod
    def column_order(self, name: str) -> "Swap | None":
        """That of a tensor of blocks, if it is not Hugging Face's."""


class DummyConfig(QuantizationConfig):
    """How to quantize random weights for a Hugging Face config."""

    weight_format = GGUF
    tensor_names = ()

    file_type: str = "Q4_K_M"

    def converts(self, module: Module) -> bool:
        return module.kind != "router"
