"""Qwen3: a norm on each head of q and of k."""

from dataclasses import replace

from engine.models.attention import AttentionDesign
from engine.models.decoder import Decoder


class Qwen3(Decoder):
    features = frozenset({"attention_bias", "sliding_window", "layer_types"})

    def attention_design(self, layer: int) -> AttentionDesign:
        return replace(super().attention_design(layer), make_head_norm=self.make_norm)
