"""Gemma 2: norms on both sides of attention and of the MLP, windows, and caps on scores and logits."""

from dataclasses import replace

from torch import Tensor

from engine.kernels import Activation
from engine.models.attention import AttentionDesign
from engine.models.decoder import PreNormBlock
from engine.models.features import activation_named
from engine.models.gemma import Gemma
from engine.plugin import Apply, Batch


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
        logits, cap = super().logits(hidden, batch), self.config.final_logit_softcapping
        return logits.float().div_(cap).tanh_().mul_(cap) if cap else logits

    def make_block(self, name: str, layer: int) -> PreNormBlock:
        plain = super().make_block(name, layer)
        before_mlp = self.make_norm(f"{name}.pre_feedforward_layernorm", self.hidden_size)
        after_mlp = self.make_norm(f"{name}.post_feedforward_layernorm", self.hidden_size)
        # Here, post_attention_layernorm really does follow attention.
        attention = _then(plain.attention, plain.mlp_norm)
        return PreNormBlock(plain.attention_norm, attention, before_mlp, _then(plain.mlp, after_mlp))

    def attention_design(self, layer: int) -> AttentionDesign:
        scale, cap = self.config.query_pre_attn_scalar**-0.5, self.config.attn_logit_softcapping
        return replace(super().attention_design(layer), scale=scale, soft_cap=cap)

    def activation(self) -> Activation:
        return activation_named("hidden_activation", self.config.hidden_activation)


def _then(first: Apply, second: Apply) -> Apply:
    return lambda x, batch: second(first(x, batch), batch)
