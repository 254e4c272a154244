"""Where a checkpoint keeps its text model, which may be one part of several."""

from typing import NamedTuple

from transformers import PreTrainedConfig

from engine.plugin import ModelBuilder

# Bodies, each with its head. Gemma 3's published files nest them one way, and transformers 5 another.
_NESTED = {
    # As transformers 5.4 and 5.5 saved Qwen3.5.
    "model.language_model.language_model.language_model": "lm_head",
    "model.language_model": "lm_head",
    "language_model.model": "language_model.lm_head",
}


class TextPart(NamedTuple):
    config: PreTrainedConfig
    body_name: str
    head_name: str
    is_tied: bool


def find_text_part(config: PreTrainedConfig, builder: ModelBuilder) -> TextPart:
    """The names go by the tensors, since a text-only config often comes with a multimodal model's names."""
    body_name = next(filter(builder.has, _NESTED), "model")
    text = config.get_text_config()
    # Of a multimodal config, the outer entry counts, and there a null has always meant tied.
    is_tied = config.tie_word_embeddings if text is config else config.tie_word_embeddings is not False
    return TextPart(text, body_name, _NESTED.get(body_name, "lm_head"), bool(is_tied))
