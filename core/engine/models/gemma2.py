"""Gemma 2: norms on both sides of attention and of the MLP, windows, and caps on scores and logits."""

from dataclasses import replace

from torch import Tensor

from engine.kernels import Activation
from engine.models.attention import AttentionDesign
from engine.models.decoder import PreNormBlock
from engine.models.features import activation_named
from engine.models.gemma import Gemma
from engine.models.layers import RMSNorm, capped, chained
from engine.plugin import Batch


class Gemma2(Gemma):
    features = frozenset(
        {
            "attention_bias",
            "sliding_window",
            "layer_types",
            "query_pre_attn_scalar",
            "attn_logit_softcapping",
            "final_logit_softcapping",
        }
    )

    def logits(self, hidden: Tensor, batch: Batch) -> Tensor:
        return capped(super().logits(hidden, batch), self.config.final_logit_softcapping)

    def make_block(self, name: str, layer: int) -> PreNormBlock:
        def norm(part: str) -> RMSNorm:
            return self.make_norm(f"{name}.{part}_layernorm", self.hidden_size)

        # Here, post_attention_layernorm really does follow attention.
        return PreNormBlock(
            norm("input"),
            chained(self.make_attention(name, layer), norm("post_attention")),
            norm("pre_feedforward"),
            chained(self.make_mlp(name, layer), norm("post_feedforward")),
        )

    def attention_design(self, layer: int) -> AttentionDesign:
        scale, cap = self.config.query_pre_attn_scalar**-0.5, self.config.attn_logit_softcapping
        return replace(super().attention_design(layer), scale=scale, soft_cap=cap)

    def activation(self) -> Activation:
        return activation_named("hidden_activation", self.config.hidden_activation)
