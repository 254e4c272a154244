"""The decoder-only transformer: an embedding, blocks, a norm and a head."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from engine.models.layers import RMSNorm
from engine.plugin import Apply, Batch, Forward, ModelBuilder, State


@dataclass(frozen=True)
class PreNormBlock:
    """Its state is two tensors whose sum is the hidden state, so that each addition fuses with a norm."""

    attention_norm: RMSNorm
    attention: Apply
    mlp_norm: RMSNorm
    mlp: Apply

    def __call__(self, state: State, batch: Batch) -> State:
        update, residual = state
        x, residual = self.attention_norm.of_sum(update, residual, batch)
        x, residual = self.mlp_norm.of_sum(self.attention(x, batch), residual, batch)
        return self.mlp(x, batch), residual


class Decoder:
    def __init__(
        self,
        builder: ModelBuilder,
        config: PreTrainedConfig,
        make_block: Callable[[str], Forward],
        max_positions: int,
    ) -> None:
        self.vocab_size: int = config.vocab_size
        self.max_positions = max_positions
        shape = self.vocab_size, config.hidden_size
        self._embedding = builder.embedding("model.embed_tokens", *shape)
        names = [f"model.layers.{index}" for index in range(config.num_hidden_layers)]
        self._blocks = [builder.block(name, make_block(name)) for name in names]
        self._norm = RMSNorm(builder, "model.norm", config.hidden_size, config.rms_norm_eps)
        tied_to = "model.embed_tokens" if config.tie_word_embeddings else None
        self._head = builder.head("lm_head", *shape, tied_to=tied_to)

    def forward(self, token_ids: Tensor, batch: Batch) -> Tensor:
        embedded = self._embedding(token_ids, batch)
        state: State = embedded, torch.zeros_like(embedded)
        for block in self._blocks:
            state = block(state, batch)
        update, residual = state
        return self._norm.of_sum(update, residual, batch)[0]

    def logits(self, hidden: Tensor, batch: Batch) -> Tensor:
        return self._head(hidden, batch)
