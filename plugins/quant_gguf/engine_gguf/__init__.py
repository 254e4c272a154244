"""GGUF files, as llama.cpp writes them."""

from collections.abc import Generator

from engine.plugin import Adapter, Checkpoint, Module, Outline, PluginInfo, Settings, WeightSpec, hookimpl
from engine_gguf.container.choice import has_suffix
from engine_gguf.container.locate import locate, locate_adapter
from engine_gguf.declarations import BLOCKS_PREFIX, GGUF, DummyConfig, GgufFiles


@hookimpl
def engine_plugin_info() -> PluginInfo:
    return PluginInfo(
        api_version=1,
        summary="GGUF: llama.cpp's files, with their config and tokenizer, and its adapters",
        provides=(GGUF,),
        needs_modules=("gguf",),
        pip_requirement="engine[gguf]",
    )


@hookimpl
def engine_open_checkpoint(settings: Settings) -> Checkpoint | None:
    if (location := locate(settings.core)) is None:
        return None
    from engine_gguf.checkpoint import GgufCheckpoint, RandomCheckpoint
    from engine_gguf.container.split_sets import read_headers

    kind = RandomCheckpoint if settings.core.load_format == "dummy" else GgufCheckpoint
    checkpoint = kind(read_headers(location))
    checkpoint.commit = location.collection.commit
    return checkpoint


@hookimpl
def engine_read_adapter(reference: str, outline: Outline, settings: Settings) -> Adapter | None:
    if (location := locate_adapter(reference, settings.core.download_dir)) is None:
        return None
    from engine_gguf.adapter import read_adapter
    from engine_gguf.container.split_sets import read_headers

    return read_adapter(read_headers(location), outline)


@hookimpl
def engine_check_plan(settings: Settings) -> str | None:
    if (tokenizer := settings.core.tokenizer) and has_suffix(tokenizer):
        return "tokenizer= takes a Hugging Face tokenizer. For the one in a GGUF file, leave it unset."
    return None


@hookimpl
def engine_load_weight(module: Module, checkpoint: Checkpoint, settings: Settings) -> WeightSpec | None:
    if (type_name := _type_of(module, checkpoint, settings)) is None:
        return None
    from engine_gguf.spec import make_spec

    return make_spec(module, checkpoint, type_name)


@hookimpl(specname="engine_load_weight", wrapper=True)
def count_floats_as_gguf(
    checkpoint: Checkpoint, settings: Settings
) -> Generator[None, list[WeightSpec], list[WeightSpec]]:
    """An F16 file's weights are all dense, but `quantization="gguf"` is true of it."""
    claims = yield
    if GGUF.goes_by(settings.core.quantization) and isinstance(checkpoint, GgufFiles):
        for claim in claims:
            claim.format = GGUF
    return claims


def _type_of(module: Module, checkpoint: Checkpoint, settings: Settings) -> str | None:
    if checkpoint.is_dummy and (config := DummyConfig.for_module(module, checkpoint, settings)):
        from engine_gguf.dummy import choose_type

        return choose_type(config.file_type, module, checkpoint.config)
    for name in checkpoint.last_names:
        if name.startswith(BLOCKS_PREFIX) and f"{module.name}.{name}" in checkpoint.tensors:
            return name.removeprefix(BLOCKS_PREFIX)
    return None
