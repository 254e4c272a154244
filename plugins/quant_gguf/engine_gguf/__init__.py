"""GGUF files, as llama.cpp writes them."""

from engine.plugin import Checkpoint, Module, PluginInfo, Settings, WeightSpec, hookimpl
from engine_gguf.declarations import BLOCKS_PREFIX, GGUF, DummyConfig


@hookimpl
def engine_plugin_info() -> PluginInfo:
    return PluginInfo(
        api_version=1,
        summary="GGUF: llama.cpp's files, with their config and tokenizer",
        provides=(GGUF,),
        needs_modules=("gguf",),
        pip_requirement="engine[gguf]",
    )


@hookimpl
def engine_load_weight(module: Module, checkpoint: Checkpoint, settings: Settings) -> WeightSpec | None:
    if (type_name := _type_of(module, checkpoint, settings)) is None:
        return None
    from engine_gguf.spec import BlockSpec

    return BlockSpec(module, checkpoint, type_name)


def _type_of(module: Module, checkpoint: Checkpoint, settings: Settings) -> str | None:
    if checkpoint.is_dummy and (config := DummyConfig.for_module(module, checkpoint, settings)):
        from engine_gguf.dummy import choose_type

        return choose_type(config.file_type, module, checkpoint.config)
    for name in checkpoint.last_names:
        if name.startswith(BLOCKS_PREFIX) and f"{module.name}.{name}" in checkpoint.tensors:
            return name.removeprefix(BLOCKS_PREFIX)
    return None
