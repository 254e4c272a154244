"""AQLM checkpoints: additive quantization with codebooks."""

from collections.abc import Mapping
from typing import Any

from engine.plugin import Checkpoint, Module, PluginInfo, Settings, WeightSpec, hookimpl
from engine_aqlm.config import AQLM, AqlmConfig


@hookimpl
def engine_plugin_info() -> PluginInfo:
    return PluginInfo(
        api_version=1, summary="AQLM: sums of codebook entries, such as 1x16 and 2x8", provides=(AQLM,)
    )


@hookimpl
def engine_amend_config(entries: Mapping[str, Any]) -> dict[str, Any] | None:
    """Before transformers knew the format, its checkpoints had model types and code of their own."""
    model_type, scheme = entries.get("model_type"), entries.get("aqlm")
    if not (isinstance(model_type, str) and model_type.endswith("_aqlm")):
        return None
    amended: dict[str, Any] = {"model_type": model_type.removesuffix("_aqlm"), "auto_map": {}}
    if isinstance(class_names := entries.get("architectures"), list):
        amended["architectures"] = [str(name).removesuffix("_AQLM") for name in class_names]
    if isinstance(scheme, dict):
        amended["quantization_config"] = scheme | {"quant_method": AQLM.name}
    return amended


@hookimpl
def engine_load_weight(module: Module, checkpoint: Checkpoint, settings: Settings) -> WeightSpec | None:
    from engine_aqlm.spec import AqlmSpec

    config = AqlmConfig.for_module(module, checkpoint, settings)
    return AqlmSpec(module, checkpoint, config) if config else None
