"""Random weights for a config, for measuring a model without its files."""

import re
import zlib
from collections.abc import Callable
from functools import cached_property

import torch
from transformers import PreTrainedConfig

from engine.loading.checkpoints import HuggingFaceCheckpoint
from engine.plugin import CoreOptions, Index, TensorInfo
from engine.plugin.files import Files

# Random layers make a sequence's tokens alike, and so send all to the same experts, unless drowned out.
_ROUTED_EMBEDDING_GAIN = 1000
_GAIN = re.compile(r"(norm(_[0-9])?\.weight|\.(per_expert_)?scale|\.layer_scalar)$")


class DummyCheckpoint(HuggingFaceCheckpoint):
    """Has whatever tensors a format expects, filled with random values that depend only on their names."""

    is_dummy = True

    def __init__(self, files: Files, options: CoreOptions) -> None:
        super().__init__(files, options)
        self._makers: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {}

    @cached_property
    def _stated_dtype(self) -> torch.dtype:
        return self.config.dtype if isinstance(self.config.dtype, torch.dtype) else torch.float32

    def list_tensors(self) -> dict[str, TensorInfo]:
        return {}

    def expect(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: torch.dtype | None = None,
        *,
        dummy: Callable[[torch.Tensor], torch.Tensor] | None = None,
    ) -> TensorInfo:
        if dummy:
            self._makers[name] = dummy
        self._listing.setdefault(name, TensorInfo(name, shape, dtype or self._stated_dtype))
        return super().expect(name, shape, dtype)

    def read_part(self, name: str, index: Index, device: torch.device) -> torch.Tensor:
        info = self.tensors[name]
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        # torch draws no 8-bit floats.
        is_narrow_float = info.dtype.is_floating_point and info.dtype.itemsize == 1
        tensor = torch.empty(
            info.shape, dtype=torch.float16 if is_narrow_float else info.dtype, device=device
        )
        if info.dtype.is_floating_point:
            # About the size of trained values, so that activations neither vanish nor overflow.
            middle = 1.0 if _GAIN.search(name) else 0.0
            spread = 0.03 * (embedding_gain(self.config) if name.endswith("embed_tokens.weight") else 1)
            tensor.uniform_(middle - spread, middle + spread, generator=generator)
        else:
            tensor.view(torch.uint8).random_(generator=generator)
        if name in self._makers:
            tensor.copy_(self._makers[name](tensor))
        part = tensor[index].to(info.dtype)
        return part if part.numel() == tensor.numel() else part.clone(memory_format=torch.contiguous_format)


def embedding_gain(config: PreTrainedConfig) -> int:
    """How much larger than other random weights the embedding should be."""
    has_experts = any(
        getattr(config.get_text_config(), key, 0) for key in ("num_experts_per_tok", "top_k_experts")
    )
    return _ROUTED_EMBEDDING_GAIN if has_experts else 1
