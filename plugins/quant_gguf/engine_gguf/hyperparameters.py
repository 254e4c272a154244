"""The metadata under an architecture's name, checked. What may be missing has llama.cpp's default."""

import logging
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from engine.plugin import UnsupportedError
from engine.plugin.options import explain

logger = logging.getLogger(__name__)
# Tensors imply the sizes among these, and Llama 3.1's factors. RoPE's sections matter only to images.
_HARMLESS = {
    "attention.layer_norm_epsilon",
    "attention.value_length",
    "attention.value_length_swa",
    "pooling_type",
    "rope.dimension_sections",
    "rope.scaling.finetuned",
    "rope.scaling.high_freq_factor",
    "rope.scaling.low_freq_factor",
    "vocab_size",
}
# An unknown entry like these would change what the model computes.
_WEIGHTY = re.compile(r"^(attention|rope)\.|_(scale|activation|softcapping)$")


def _same_for_all_layers(value: object) -> object:
    if isinstance(value, list) and len(set(value)) != 1:
        raise ValueError("should be the same for all layers")
    return value[0] if isinstance(value, list) else value


def _of_first_layer(value: object) -> object:
    return value[0] if isinstance(value, list) and value else value


def _count(most: int, least: int = 1) -> Any:
    """The model's code allocates by some of these before it meets a tensor that contradicts them."""
    return Field(ge=least, le=most, strict=True)


_Uniform = BeforeValidator(_same_for_all_layers)
Size = Annotated[int, _count(1 << 20), _Uniform]
FirstSize = Annotated[int, _count(1 << 20), BeforeValidator(_of_first_layer)]
ByLayer = Annotated[list[Size], Field(min_length=1)]
Length = Annotated[int, _count(1 << 26, least=0)]
Experts = Annotated[int, _count(1024, least=0), _Uniform]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
"""Zero means unset."""
Stretch = Annotated[Amount, Field(le=1 << 16)]


class Hyperparameters(BaseModel):
    """A field's key has a dot for each double underscore."""

    model_config = ConfigDict(frozen=True, alias_generator=lambda name: name.replace("__", "."))

    block_count: Annotated[int, _count(1024)]
    nextn_predict_layers: Annotated[int, _count(0, least=0)] = 0
    context_length: Annotated[int, _count(1 << 26)]
    embedding_length: Size
    feed_forward_length: Size
    expert_feed_forward_length: Size | None = None
    expert_count: Experts = 0
    expert_used_count: Experts = 0
    attention__head_count: Size
    attention__head_count_kv: Size | None = None
    attention__key_length: Size | None = None
    attention__layer_norm_rms_epsilon: Amount
    attention__sliding_window: Length | None = None
    attention__sliding_window_pattern: Length | list[bool] | None = None
    attn_logit_softcapping: Amount | None = None
    final_logit_softcapping: Amount | None = None

    rope__dimension_count: Size | None = None
    rope__freq_base: Amount = 0
    rope__freq_base_swa: Amount = 0
    rope__scale_linear: Stretch = 0
    rope__scaling__type: Literal["none", "linear", "yarn", "longrope"] = "linear"
    rope__scaling__factor: Stretch = 0
    rope__scaling__attn_factor: Amount = 0
    rope__scaling__original_context_length: Length = 0
    rope__scaling__yarn_attn_factor: Amount = 0
    rope__scaling__yarn_beta_fast: Amount | None = None
    rope__scaling__yarn_beta_slow: Amount | None = None
    rope__scaling__yarn_truncate: bool | None = None

    # Other values would change what the model computes.
    attention__causal: Literal[True] = True
    expert_gating_func: Literal[1] = 1
    expert_group_count: Literal[0, 1] = 0
    rope__scaling__yarn_ext_factor: Annotated[float, Field(ge=1, le=1)] = 1

    @classmethod
    def read(cls, metadata: Mapping[str, Any], architecture: str, name: str) -> Self:
        prefix = f"{architecture}."
        own = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
        unread = sorted(own.keys() - _HARMLESS - {field.alias for field in cls.model_fields.values()})
        if weighty := next(filter(_WEIGHTY.search, unread), None):
            raise UnsupportedError(
                f"{name} has {prefix}{weighty}, which is not supported. "
                "Use a file that llama.cpp's converter wrote."
            )
        if lacking := [f.alias for f in cls.model_fields.values() if f.is_required() and f.alias not in own]:
            raise UnsupportedError(f"{name} lacks {prefix}{lacking[0]}. Convert the model again.")
        try:
            known = cls.model_validate(own)
        except ValidationError as error:
            raise UnsupportedError(
                f"{name} has {architecture} metadata that is damaged or not supported. {explain(error)} "
                "Use another conversion of the model."
            ) from None
        if unread:
            logger.warning("%s has %s metadata that goes unused: %.400s", name, architecture, unread)
        return known

    @property
    def num_layers(self) -> int:
        return self.block_count - self.nextn_predict_layers

    @property
    def head_size(self) -> int:
        return self.attention__key_length or self.embedding_length // self.attention__head_count

    @property
    def kv_heads(self) -> int:
        return self.attention__head_count_kv or self.attention__head_count

    @property
    def num_turned(self) -> int:
        """The features of a head that RoPE turns."""
        return self.rope__dimension_count or self.head_size

    @property
    def rope_stretch(self) -> float:
        factor = self.rope__scaling__factor or self.rope__scale_linear or 1.0
        return 1.0 if self.rope__scaling__type == "none" else factor


class Gemma4Hyperparameters(Hyperparameters):
    """Sizes without `swa` in their keys are those of the layers that attend to everything."""

    feed_forward_length: FirstSize
    feed_forward_lengths: Size | ByLayer = Field(alias="feed_forward_length")
    attention__head_count_kv: FirstSize
    kv_head_counts: Size | ByLayer = Field(alias="attention.head_count_kv")
    attention__sliding_window: Size
    attention__sliding_window_pattern: list[bool]
    attention__key_length_swa: Size
    attention__shared_kv_layers: Length = 0
    embedding_length_per_layer_input: Length = 0
    rope__dimension_count_swa: Size | None = None


class Qwen35Hyperparameters(Hyperparameters):
    """Its DeltaNet's sizes go by the keys of Mamba's."""

    nextn_predict_layers: Length = 0
    # Where there are experts, nothing has this width.
    feed_forward_length: Size = 1
    expert_shared_feed_forward_length: Size | None = None
    attention__recurrent_layers: bool | list[bool] | None = None
    full_attention_interval: Size = 4
    ssm__conv_kernel: Size
    ssm__group_count: Size
    ssm__state_size: Size
    ssm__time_step_rank: Size
    ssm__inner_size: Size


def read_hyperparameters(metadata: Mapping[str, Any], architecture: str, name: str) -> Hyperparameters:
    return _EXTENDED.get(architecture, Hyperparameters).read(metadata, architecture, name)


_EXTENDED: dict[str, type[Hyperparameters]] = {
    "gemma4": Gemma4Hyperparameters,
    "qwen35": Qwen35Hyperparameters,
    "qwen35moe": Qwen35Hyperparameters,
}
