"""Checkpoints in AutoRound's own format. Those that it exports as GPTQ or AWQ are read as such."""

from engine.plugin import Checkpoint, Module, PluginInfo, Settings, WeightSpec, hookimpl
from engine_autoround.config import AUTOROUND, AutoRoundConfig


@hookimpl
def engine_plugin_info() -> PluginInfo:
    summary = "AutoRound: 2, 3, 4 and 8 bits, mixed by module"
    return PluginInfo(api_version=1, summary=summary, provides=(AUTOROUND,))


@hookimpl
def engine_load_weight(module: Module, checkpoint: Checkpoint, settings: Settings) -> WeightSpec | None:
    from engine_autoround.spec import claim

    config = AutoRoundConfig.for_module(module, checkpoint, settings)
    return claim(module, checkpoint, config) if config else None
