"""Gemma: norms that multiply by one more than their weight, and a scaled embedding."""

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from engine.kernels import Activation
from engine.models.decoder import Decoder
from engine.models.layers import RMSNorm
from engine.plugin import Batch, ModelBuilder


class Gemma(Decoder):
    features = frozenset({"attention_bias"})

    def __init__(self, config: PreTrainedConfig, builder: ModelBuilder) -> None:
        super().__init__(config, builder)
        self._embedding_scale = embedding_scale(self.hidden_size, builder.dtype)

    def embed(self, token_ids: Tensor, batch: Batch) -> Tensor:
        return super().embed(token_ids, batch) * self._embedding_scale

    def make_norm(self, name: str, size: int) -> RMSNorm:
        return RMSNorm(self.builder, name, size, self.config.rms_norm_eps, plus=1.0)

    def activation(self) -> Activation:
        # The first releases say "gelu" and mean its approximation.
        return "gelu_tanh" if self.config.hidden_act == "gelu" else super().activation()


def embedding_scale(size: int, dtype: torch.dtype) -> float:
    """Rounded as in training: in bfloat16, the root of 3,072 is 55.5."""
    return torch.tensor(size**0.5, dtype=dtype).item()
