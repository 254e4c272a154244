"""Gemma 3: norms on q and k in place of the cap on scores. Of a multimodal checkpoint, the text part runs."""

from dataclasses import replace

from transformers import PreTrainedConfig

from engine.models.attention import AttentionDesign
from engine.models.gemma2 import Gemma2
from engine.plugin import ModelBuilder


class Gemma3(Gemma2):
    features = frozenset(
        {
            "attention_bias",
            "sliding_window",
            "layer_types",
            "query_pre_attn_scalar",
            "final_logit_softcapping",
        }
    )

    def attention_design(self, layer: int) -> AttentionDesign:
        return replace(super().attention_design(layer), make_head_norm=self.make_norm)


class Gemma3Multimodal(Gemma3):
    def __init__(self, config: PreTrainedConfig, builder: ModelBuilder) -> None:
        # Published files, and transformers 5 in memory, nest the parts differently.
        if builder.has("model.language_model"):
            self.body_name, parent = "model.language_model", "model."
        else:
            self.body_name, self.head_name, parent = "language_model.model", "language_model.lm_head", ""
        builder.skip(f"{parent}vision_tower")
        builder.skip(f"{parent}multi_modal_projector")
        config.text_config.tie_word_embeddings = config.tie_word_embeddings is not False
        super().__init__(config.text_config, builder)
