"""The decoder-only transformer: an embedding, blocks, a norm and a head."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from engine.kernels import Activation
from engine.models.attention import Attention, AttentionDesign
from engine.models.features import activation_named, refuse_features, window_of
from engine.models.layers import GatedMLP, MLPDesign, RMSNorm
from engine.models.rope import Rope
from engine.models.text_part import find_text_part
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
    """The plainest such model. A family overrides the parts in which it differs."""

    features: ClassVar[frozenset[str]] = frozenset()
    """Which it implements of `attention_bias`, `partial_rotary_factor` and those in `models/features.py`."""

    def __init__(self, config: PreTrainedConfig, builder: ModelBuilder) -> None:
        config, self.body_name, head_name, is_tied = find_text_part(config, builder)
        refuse_features(config, self.features)
        self.config, self.builder = config, builder
        self.vocab_size: int = config.vocab_size
        self.hidden_size: int = config.hidden_size
        self.state_widths: tuple[int, ...] = self.hidden_size, self.hidden_size
        self._ropes: dict[tuple[str | None, int], Rope] = {}

        embedding_name, shape = f"{self.body_name}.embed_tokens", (self.vocab_size, self.hidden_size)
        self._embedding = builder.embedding(embedding_name, *shape, tied_to=head_name if is_tied else None)
        self.declare_inputs()
        for layer in range(config.num_hidden_layers):
            name = f"{self.body_name}.layers.{layer}"
            builder.block(name, self.make_block(name, layer))
        self.norm = self.make_norm(f"{self.body_name}.norm", self.hidden_size)
        self._head = builder.head(head_name, *shape, tied_to=embedding_name if is_tied else None)
        self.max_positions = min((rope.max_positions for rope in self._ropes.values()), default=0)

    def enter(self, token_ids: Tensor, batch: Batch) -> State:
        embedded = self.embed(token_ids, batch)
        return embedded, torch.zeros_like(embedded)

    def leave(self, state: State, batch: Batch) -> Tensor:
        update, residual = state
        return self.norm.of_sum(update, residual, batch)[0]

    def embed(self, token_ids: Tensor, batch: Batch) -> Tensor:
        return self._embedding(token_ids, batch)

    def logits(self, hidden: Tensor, batch: Batch) -> Tensor:
        return self._head(hidden, batch)

    def declare_inputs(self) -> None:
        """Whatever `enter` uses besides the embedding."""

    def make_block(self, name: str, layer: int) -> Forward:
        return PreNormBlock(
            self.make_norm(f"{name}.input_layernorm", self.hidden_size),
            self.make_attention(name, layer),
            self.make_norm(f"{name}.post_attention_layernorm", self.hidden_size),
            self.make_mlp(name, layer),
        )

    def make_norm(self, name: str, size: int) -> RMSNorm:
        return RMSNorm(self.builder, name, size, self.config.rms_norm_eps)

    def make_attention(self, block_name: str, layer: int) -> Apply:
        return Attention(self.builder, f"{block_name}.self_attn", self.attention_design(layer))

    def make_mlp(self, block_name: str, layer: int) -> Apply:
        return GatedMLP(self.builder, f"{block_name}.mlp", self.mlp_design())

    def attention_design(self, layer: int) -> AttentionDesign:
        bias = "attention_bias" in self.features and self.config.attention_bias
        config = self.config.per_layer_config[layer]
        head_size = getattr(config, "head_dim", None) or self.hidden_size // config.num_attention_heads
        return AttentionDesign(
            hidden_size=self.hidden_size,
            num_heads=config.num_attention_heads,
            num_kv_heads=config.num_key_value_heads,
            head_size=head_size,
            rope=self._rope(config, layer, head_size),
            scale=head_size**-0.5,
            window=window_of(config, layer) if "sliding_window" in self.features else None,
            qkv_bias=bias,
            output_bias=bias,
        )

    def mlp_design(self) -> MLPDesign:
        width = self.config.intermediate_size
        return MLPDesign(hidden_size=self.hidden_size, width=width, activation=self.activation())

    def activation(self) -> Activation:
        return activation_named("hidden_act", self.config.hidden_act)

    def _rope(self, config: PreTrainedConfig, layer: int, head_size: int) -> Rope:
        """One for all layers, or for all of a type if the config's parameters go by type."""
        layer_type = None if "rope_type" in config.rope_parameters else config.layer_types[layer]
        if (key := (layer_type, head_size)) not in self._ropes:
            may_be_partial = "partial_rotary_factor" in self.features
            self._ropes[key] = Rope(self.builder, config, head_size, layer_type, may_be_partial)
        return self._ropes[key]
