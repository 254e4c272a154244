"""Decides which modules are in the format, and where their codes come from."""

import logging
from functools import cache

from engine.plugin import Checkpoint, Module, Settings, WeightSpec
from engine.plugin.quantization import quantizes_on_load, stated_quantization
from engine_bitsandbytes.config import BITSANDBYTES, BitsAndBytesConfig, BitsAndBytesOptions
from engine_bitsandbytes.dummy import DummySpec
from engine_bitsandbytes.on_load import QuantizingSpec
from engine_bitsandbytes.stored import StoredSpec

logger = logging.getLogger(__name__)


def claim(module: Module, checkpoint: Checkpoint, settings: Settings) -> WeightSpec | None:
    if stated_quantization(checkpoint):
        if (config := BitsAndBytesConfig.for_module(module, checkpoint, settings)) is None:
            return None
        if checkpoint.is_dummy:
            return DummySpec(module, checkpoint, config.bnb_4bit_quant_type)
        return StoredSpec(module, checkpoint, config)

    options = settings[BitsAndBytesOptions]
    if not (quantizes_on_load(BITSANDBYTES, checkpoint, settings) and _is_linear_layer(module)):
        return None
    if module.expert is not None and not options.bnb_4bit_quantize_experts:
        _warn_of_dense_experts(checkpoint.name)
        return None
    if checkpoint.is_dummy:
        return DummySpec(module, checkpoint, options.bnb_4bit_quant_type)
    stored = checkpoint.tensors.get(f"{module.name}.weight")
    # Anything else is another format's, or the core's to report.
    if stored is None or not stored.dtype.is_floating_point:
        return None
    return QuantizingSpec(module, checkpoint, options.bnb_4bit_quant_type, options.bnb_4bit_use_double_quant)


def _is_linear_layer(module: Module) -> bool:
    """transformers quantizes each `nn.Linear` but the head. A router is one only if it has a `proj`."""
    return module.kind == "linear" or (module.kind == "router" and module.name.endswith(".proj"))


@cache
def _warn_of_dense_experts(model: str) -> None:
    logger.warning(
        "The experts of %s stay unquantized, as in transformers 5. To quantize them too, set "
        "bnb_4bit_quantize_experts=True.",
        model,
    )
