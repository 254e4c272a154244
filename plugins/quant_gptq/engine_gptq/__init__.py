"""GPTQ checkpoints, as AutoGPTQ, GPTQModel and transformers save them."""

from engine.plugin import Checkpoint, Module, PluginInfo, Settings, WeightSpec, hookimpl
from engine_gptq.config import GPTQ, GptqConfig


@hookimpl
def engine_plugin_info() -> PluginInfo:
    return PluginInfo(api_version=1, summary="GPTQ: 2, 3, 4 and 8 bits, with act-order", provides=(GPTQ,))


@hookimpl
def engine_load_weight(module: Module, checkpoint: Checkpoint, settings: Settings) -> WeightSpec | None:
    from engine_gptq.spec import GptqSpec

    config = GptqConfig.for_module(module, checkpoint, settings)
    return GptqSpec(module, checkpoint, config) if config else None
