"""FP8 checkpoints, and dense ones rounded to FP8 as they load."""

from engine.plugin import Checkpoint, Module, PluginInfo, Settings, WeightSpec, hookimpl
from engine_fp8.config import FP8, Fp8Config


@hookimpl
def engine_plugin_info() -> PluginInfo:
    return PluginInfo(
        api_version=1, summary="FP8: per tensor, channel or block, or quantized on load", provides=(FP8,)
    )


@hookimpl
def engine_load_weight(module: Module, checkpoint: Checkpoint, settings: Settings) -> WeightSpec | None:
    from engine_fp8.spec import QuantizingSpec, StoredSpec, is_to_be_quantized

    if config := Fp8Config.for_module(module, checkpoint, settings):
        return StoredSpec(module, checkpoint, config)
    return QuantizingSpec(module, checkpoint) if is_to_be_quantized(module, checkpoint, settings) else None
