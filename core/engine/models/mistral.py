"""Mistral: a window on every layer, or on those that `layer_types` marks."""

from engine.models.decoder import Decoder


class Mistral(Decoder):
    features = frozenset({"sliding_window", "layer_types"})
