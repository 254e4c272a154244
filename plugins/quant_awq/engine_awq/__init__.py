"""AWQ checkpoints, as AutoAWQ saves them."""

from engine.plugin import Checkpoint, Module, PluginInfo, Settings, WeightSpec, hookimpl
from engine_awq.config import AWQ, AwqConfig


@hookimpl
def engine_plugin_info() -> PluginInfo:
    return PluginInfo(api_version=1, summary="AWQ: 4 bits, in the gemm and gemv layouts", provides=(AWQ,))


@hookimpl
def engine_load_weight(module: Module, checkpoint: Checkpoint, settings: Settings) -> WeightSpec | None:
    from engine_awq.spec import GemmSpec, GemvSpec

    if (config := AwqConfig.for_module(module, checkpoint, settings)) is None:
        return None
    spec = GemmSpec if config.version == "gemm" else GemvSpec
    return spec(module, checkpoint, group_size=config.group_size)
