"""Checkpoints in the compressed-tensors format, as llm-compressor saves them."""

from collections.abc import Mapping
from typing import Any

from engine.plugin import Checkpoint, Module, PluginInfo, Settings, WeightSpec, hookimpl
from engine.plugin.quantization import stated_quantization
from engine_compressed_tensors.config import COMPRESSED_TENSORS, CompressedTensorsConfig


@hookimpl
def engine_plugin_info() -> PluginInfo:
    summary = "compressed-tensors: W4A16, W8A16, and the weights of W8A8 and FP8"
    return PluginInfo(api_version=1, summary=summary, provides=(COMPRESSED_TENSORS,))


@hookimpl
def engine_amend_config(entries: Mapping[str, Any]) -> Mapping[str, Any] | None:
    older = entries.get("compression_config")
    if entries.get("quantization_config") or not isinstance(older, dict):
        return None
    # Unrelated tools use this name too.
    is_own = (
        COMPRESSED_TENSORS.goes_by(older.get("quant_method"))
        or {"config_groups", "sparsity_config"} & older.keys()
    )
    return {"quantization_config": older | {"quant_method": COMPRESSED_TENSORS.name}} if is_own else None


@hookimpl
def engine_load_weight(module: Module, checkpoint: Checkpoint, settings: Settings) -> WeightSpec | None:
    from engine_compressed_tensors.spec import carve_expert, claim, ignore_calibration

    if COMPRESSED_TENSORS.goes_by(stated_quantization(checkpoint).get("quant_method")):
        carve_expert(module, checkpoint)
        ignore_calibration(module, checkpoint)
    config = CompressedTensorsConfig.for_module(module, checkpoint, settings)
    return claim(module, checkpoint, config) if config else None
