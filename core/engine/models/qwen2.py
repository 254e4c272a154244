"""Qwen2 and Qwen2.5: biases on q, k and v."""

from dataclasses import replace

from engine.models.attention import AttentionDesign
from engine.models.decoder import Decoder


class Qwen2(Decoder):
    # transformers derives both from use_sliding_window and max_window_layers.
    features = frozenset({"sliding_window", "layer_types"})

    def attention_design(self, layer: int) -> AttentionDesign:
        return replace(super().attention_design(layer), qkv_bias=True)
