from engine.plugin import PluginInfo, hookimpl


@hookimpl
def engine_plugin_info() -> PluginInfo:
    return PluginInfo(api_version=1)
