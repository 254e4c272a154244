"""Rotary position embeddings. transformers supplies the scaled frequencies; a kernel does the turning."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from engine.errors import CheckpointError, UnsupportedError
from engine.kernels import Rotation
from engine.plugin import ModelBuilder

_YARN_RAMP = ("beta_fast", "beta_slow", "truncate", "finetuned")
# The types, each with the parameters of its own. "dynamic" is missing: it changes every key with each token.
_PARAMETERS = {
    "default": (),
    "linear": (),
    "proportional": (),
    "llama3": ("low_freq_factor", "high_freq_factor"),
    "yarn": ("attention_factor", "attn_factor", "mscale", "mscale_all_dim", *_YARN_RAMP),
    "longrope": ("attention_factor", "short_factor", "long_factor"),
}
_COMMON = (
    "rope_type",
    "rope_theta",
    "factor",
    "original_max_position_embeddings",
    "partial_rotary_factor",
    # These share the frequencies out among an image's axes. For text, all axes have the same position.
    "mrope_section",
    "mrope_interleaved",
)
_POSITIVE = (
    "attention_factor",
    "attn_factor",
    "rope_theta",
    "factor",
    "low_freq_factor",
    "high_freq_factor",
    "original_max_position_embeddings",
)


class Rope:
    def __init__(
        self,
        builder: ModelBuilder,
        config: PreTrainedConfig,
        head_size: int,
        layer_type: str | None = None,
        may_be_partial: bool = False,
    ) -> None:
        parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
        kind, share = parameters["rope_type"], parameters.get("partial_rotary_factor") or 1
        if share != 1 and not (may_be_partial and 0 < share < 1):
            raise UnsupportedError(
                f"partial_rotary_factor={share} is not supported for {config.model_type} models."
            )
        # A proportional RoPE pairs features across the whole head, and gives most pairs a frequency of zero.
        if (num_turned := head_size if kind == "proportional" else int(head_size * share)) % 2:
            raise UnsupportedError(
                f"RoPE turns pairs of features, but a head_dim of {head_size} gives {num_turned}."
            )
        _check(parameters, num_turned // 2)

        if kind == "default":
            exponents = torch.arange(0, num_turned, 2, dtype=torch.float32) / num_turned
            frequencies, amplitude = 1.0 / parameters["rope_theta"] ** exponents, 1.0
        else:
            frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
        self._frequencies = builder.constant(frequencies.float())
        # transformers skips attn_factor, by which YaRN's authors and vLLM multiply.
        self._amplitude = float(amplitude) * parameters.get("attn_factor", 1)

        self.long_after: int | None = None
        """In a sequence that is longer than this, every token turns at other frequencies."""
        if kind == "longrope":
            self.long_after = int(parameters["original_max_position_embeddings"])
            long, _ = ROPE_INIT_FUNCTIONS[kind](config, seq_len=self.long_after + 1, layer_type=layer_type)
            self._long_frequencies = builder.constant(long.float())

        # Configs with these two kinds of scaling often still give the length before scaling.
        self.max_positions: int = config.max_position_embeddings
        if kind in ("linear", "yarn") and parameters["factor"]:
            unscaled = parameters.get("original_max_position_embeddings") or self.max_positions
            self.max_positions = max(self.max_positions, int(unscaled * parameters["factor"]))

    def rotation(self) -> Rotation:
        if self.long_after is None:
            return Rotation(self._frequencies.value, self._amplitude)
        return Rotation(
            self._frequencies.value, self._amplitude, self._long_frequencies.value, self.long_after
        )


def _check(parameters: Mapping[str, Any], num_frequencies: int) -> None:
    if (kind := str(parameters["rope_type"])) not in _PARAMETERS:
        raise UnsupportedError(
            f"RoPE scaling of type {kind!r} is not supported; the types are {', '.join(_PARAMETERS)}. "
            """To run within the unscaled context, pass hf_overrides={"rope_scaling": None}."""
        )
    if kind == "default" and parameters.get("factor") not in (None, 1):
        raise CheckpointError("The config's RoPE scaling has a factor but no rope_type. Add the type.")
    for name, value in parameters.items():
        if value is not None and name not in (*_COMMON, *_PARAMETERS[kind]):
            raise UnsupportedError(
                f"The config's {kind} RoPE has {name}, which is not supported. If the model does not rely on "
                "it, give rope_scaling without it in hf_overrides."
            )
        is_derived = name in ("factor", "attention_factor") and value is None and kind in ("yarn", "longrope")
        if name in _POSITIVE and not (_is_positive(value) or is_derived):
            raise CheckpointError(f"The config has {name}={value!r}. It should be a positive number.")
        if name in ("short_factor", "long_factor") and not (
            isinstance(value, list) and len(value) == num_frequencies and all(map(_is_positive, value))
        ):
            raise CheckpointError(
                f"The config's {name} should be a list of {num_frequencies} positive numbers."
            )


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and value > 0
