"""The built-in architectures, and finding the one for a config. A family is imported when it is used."""

from __future__ import annotations

import pkgutil
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from engine.errors import PluginError, UnsupportedError
from engine.plugin import Architecture, Model, ModelBuilder, traits

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def _family(model_type: str, source: str, *class_names: str, **facts: Any) -> Architecture:
    def build(config: PreTrainedConfig, builder: ModelBuilder) -> Model:
        for part in facts.get("unused_parts", ()):
            builder.skip(part)
            builder.skip(f"model.{part}")
        model: Model = pkgutil.resolve_name(f"engine.models.{source}")(config, builder)
        return model

    return Architecture(
        name=model_type,
        class_names=class_names,
        traits=frozenset({traits.GRAPH_SAFE, traits.REPLAY_SAFE, traits.PREFIX_SAFE, traits.SPLITTABLE}),
        build=build,
        **facts,
    )


def _multimodal(
    model_type: str, source: str, class_stem: str, *unused_parts: str, **facts: Any
) -> tuple[Architecture, Architecture]:
    """The whole model's type and that of its text part. Checkpoints of either may be named like the other."""
    whole, text = f"{class_stem}ForConditionalGeneration", f"{class_stem}ForCausalLM"
    spellings = (
        (r"^(model\.language_model|language_model\.model)\.", "model."),
        (rf"^language_model\.(?=lm_head)|^model\.(?=({'|'.join(unused_parts)})\.)", ""),
    )
    facts |= {"spellings": spellings, "unused_parts": unused_parts}
    return (
        _family(model_type, source, whole, text, **facts),
        _family(f"{model_type}_text", source, text, whole, **facts),
    )


_MIXTRAL_SPELLINGS = (
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"\.w1$", ".gate_proj"),
    (r"\.w2$", ".down_proj"),
    (r"\.w3$", ".up_proj"),
)
ARCHITECTURES = (
    _family("gemma", "gemma:Gemma", "GemmaForCausalLM"),
    _family("gemma2", "gemma2:Gemma2", "Gemma2ForCausalLM", overflows_float16=True),
    *_multimodal(
        "gemma3", "gemma3:Gemma3", "Gemma3", "vision_tower", "multi_modal_projector", overflows_float16=True
    ),
    _family("llama", "llama:Llama", "LlamaForCausalLM", "LLaMAForCausalLM"),
    _family("mistral", "mistral:Mistral", "MistralForCausalLM"),
    _family("mixtral", "mixtral:Mixtral", "MixtralForCausalLM", spellings=_MIXTRAL_SPELLINGS),
    _family("phi3", "phi3:Phi3", "Phi3ForCausalLM"),
    _family("qwen2", "qwen2:Qwen2", "Qwen2ForCausalLM"),
    _family("qwen3", "qwen3:Qwen3", "Qwen3ForCausalLM"),
    _family("qwen3_moe", "qwen3_moe:Qwen3Moe", "Qwen3MoeForCausalLM"),
)


def find_architecture(config: PreTrainedConfig, registry: Sequence[Architecture]) -> Architecture:
    class_names = config.architectures or []
    matches = [
        architecture
        for architecture in registry
        if architecture.name == config.model_type
        and (not class_names or set(class_names) & set(architecture.class_names))
    ]
    if len(matches) > 1:
        raise PluginError(
            f"Two plugins provide model type {config.model_type!r}. Leave one out with plugins=['no:NAME']."
        )
    if not matches:
        candidates = [each for each in registry if each.name == config.model_type] or registry
        known = ", ".join(sorted(architecture.class_names[0] for architecture in candidates))
        raise UnsupportedError(
            f"Architecture {', '.join(class_names) or '(unnamed)'} of model type {config.model_type!r} is "
            f"not supported. Use one of {known}, or install a plugin that adds it."
        )
    return matches[0]
