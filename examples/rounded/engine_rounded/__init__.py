from engine.plugin import Checkpoint, Format, Module, PluginInfo, Settings, WeightSpec, hookimpl, traits

ROUNDED = Format(name="rounded", traits=frozenset({traits.GRAPH_SAFE, traits.RELOCATABLE, traits.SPLITTABLE}))


@hookimpl
def engine_plugin_info() -> PluginInfo:
    return PluginInfo(api_version=1, summary="Rounds linear layers to 8 bits", provides=(ROUNDED,))


@hookimpl
def engine_load_weight(module: Module, checkpoint: Checkpoint, settings: Settings) -> WeightSpec | None:
    if settings.core.quantization != "rounded" or module.kind != "linear":
        return None
    from engine_rounded.weight import RoundedSpec

    return RoundedSpec(module, checkpoint)
