"""Gemma 3: norms on q and k in place of the cap on scores."""

from dataclasses import replace

from engine.models.attention import AttentionDesign
from engine.models.gemma2 import Gemma2


class Gemma3(Gemma2):
    features = Gemma2.features - {"attn_logit_softcapping"}

    def attention_design(self, layer: int) -> AttentionDesign:
        return replace(super().attention_design(layer), make_head_norm=self.make_norm)
