"""GGUF files, as llama.cpp writes them."""

from engine.plugin import PluginInfo, hookimpl


@hookimpl
def engine_plugin_info() -> PluginInfo:
    return PluginInfo(
        api_version=1,
        summary="GGUF: llama.cpp's files, with their config and tokenizer",
        needs_modules=("gguf",),
        pip_requirement="engine[gguf]",
    )
