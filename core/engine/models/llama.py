"""Llama 1 to 3, and the many models that share its layout."""

from dataclasses import replace

from engine.models.attention import AttentionDesign
from engine.models.decoder import Decoder
from engine.models.layers import MLPDesign


class Llama(Decoder):
    def attention_design(self, layer: int) -> AttentionDesign:
        bias = self.config.attention_bias
        return replace(super().attention_design(layer), qkv_bias=bias, output_bias=bias)

    def mlp_design(self) -> MLPDesign:
        return replace(super().mlp_design(), bias=self.config.mlp_bias)
