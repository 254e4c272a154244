"""Phi-3, Phi-3.5-mini and Phi-4: projections that are stored fused, and RoPE on part of a head."""

from dataclasses import replace

from engine.models.attention import AttentionDesign
from engine.models.decoder import Decoder
from engine.models.layers import MLPDesign


class Phi3(Decoder):
    features = frozenset({"sliding_window", "partial_rotary_factor"})

    def attention_design(self, layer: int) -> AttentionDesign:
        return replace(super().attention_design(layer), fused_name="qkv_proj")

    def mlp_design(self) -> MLPDesign:
        return replace(super().mlp_design(), fused_name="gate_up_proj")
