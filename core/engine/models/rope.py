"""Rotary position embeddings. transformers supplies the scaled frequencies; a kernel does the turning."""

import torch
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from engine.errors import CheckpointError, UnsupportedError
from engine.plugin import ModelBuilder

# Other kinds change their frequencies as a sequence grows, which would invalidate its cached keys.
_STATIC_KINDS = ("default", "linear", "llama3", "yarn")
_POSITIVE = (
    "rope_theta",
    "factor",
    "low_freq_factor",
    "high_freq_factor",
    "original_max_position_embeddings",
)


class Rope:
    def __init__(self, builder: ModelBuilder, config: PreTrainedConfig, head_size: int) -> None:
        parameters = config.rope_parameters
        kind = parameters["rope_type"]
        if kind not in _STATIC_KINDS:
            raise UnsupportedError(
                f"RoPE scaling of type {kind!r} is not supported; the types are {', '.join(_STATIC_KINDS)}. "
                """To run within the unscaled context, pass hf_overrides={"rope_scaling": None}."""
            )
        if parameters.get("partial_rotary_factor") not in (None, 1):
            raise UnsupportedError(f"partial_rotary_factor is not supported for {config.model_type} models.")

        if kind == "default" and parameters.get("factor") not in (None, 1):
            raise CheckpointError("The config's RoPE scaling has a factor but no rope_type. Add the type.")
        for name, value in parameters.items():
            is_positive = isinstance(value, int | float) and value > 0
            if name in _POSITIVE and not is_positive and (name, value, kind) != ("factor", None, "yarn"):
                raise CheckpointError(f"The config has {name}={value!r}. It should be a positive number.")

        if kind == "default":
            exponents = torch.arange(0, head_size, 2, dtype=torch.float32) / head_size
            frequencies, amplitude = 1.0 / parameters["rope_theta"] ** exponents, 1.0
        else:
            frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](config)
        self.frequencies = builder.constant(frequencies.float())
        self.amplitude = float(amplitude)

        # Configs with these two kinds of scaling often still give the length before scaling.
        self.max_positions: int = config.max_position_embeddings
        if kind in ("linear", "yarn") and parameters["factor"]:
            unscaled = parameters.get("original_max_position_embeddings") or self.max_positions
            self.max_positions = max(self.max_positions, int(unscaled * parameters["factor"]))
