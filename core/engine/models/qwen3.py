"""Qwen3: a norm on each head of q and of k."""

from dataclasses import replace

from engine.models.attention import AttentionDesign
from engine.models.decoder import Decoder


class Qwen3(Decoder):
    features = frozenset({"sliding_window", "layer_types"})

    def attention_design(self, layer: int) -> AttentionDesign:
        design, bias = super().attention_design(layer), self.config.attention_bias
        return replace(design, make_head_norm=self.make_norm, qkv_bias=bias, output_bias=bias)
