"""Llama 1 to 3, and the many models that share its layout."""

from dataclasses import replace

from engine.models.decoder import Decoder
from engine.models.layers import MLPDesign


class Llama(Decoder):
    features = frozenset({"attention_bias"})

    def mlp_design(self) -> MLPDesign:
        return replace(super().mlp_design(), bias=self.config.mlp_bias)
