"""The core's own plugin: checkpoints, dense weights and the built-in models use the hooks like any other.

Hooks import what they need when called, so that listing plugins and flags does not load torch.
"""

import sys
from collections.abc import Generator, Iterable

from engine.errors import OptionError
from engine.loading.capabilities import CORE_COMPONENTS
from engine.models.registry import ARCHITECTURES
from engine.parsers.registry import TOOL_PARSERS
from engine.parsers.thinking import REASONING_PARSERS
from engine.plugin import (
    Architecture,
    Checkpoint,
    Module,
    PluginInfo,
    ReasoningParser,
    Settings,
    ToolParser,
    WeightSpec,
    hookimpl,
)
from engine.plugin.hooks import API_VERSION
from engine.plugin.host import PluginHost


def create_host(plugins: Iterable[object] = ()) -> PluginHost:
    return PluginHost(sys.modules[__name__], plugins)


@hookimpl
def engine_plugin_info() -> PluginInfo:
    summary = "Hugging Face checkpoints, dense weights and the built-in models"
    return PluginInfo(api_version=API_VERSION, summary=summary, provides=CORE_COMPONENTS)


@hookimpl
def engine_architectures() -> Iterable[Architecture]:
    return ARCHITECTURES


@hookimpl(trylast=True)
def engine_reasoning_parsers() -> Iterable[ReasoningParser]:
    return REASONING_PARSERS


@hookimpl(trylast=True)
def engine_tool_parsers() -> Iterable[type[ToolParser]]:
    return TOOL_PARSERS


@hookimpl(trylast=True)
def engine_open_checkpoint(settings: Settings) -> Checkpoint:
    from engine.loading.checkpoints import FILE_KINDS, StoredCheckpoint
    from engine.loading.dummy import DummyCheckpoint
    from engine.plugin.files import locate

    options = settings.core
    if options.load_format not in (*FILE_KINDS, "dummy"):
        raise OptionError(
            f"No installed plugin reads load_format {options.load_format!r}. "
            "Use auto, safetensors, pt or dummy."
        )
    files = locate(options.model, options.revision, options.download_dir)
    return (DummyCheckpoint if options.load_format == "dummy" else StoredCheckpoint)(files, options)


@hookimpl(wrapper=True)
def engine_load_weight(
    module: Module, checkpoint: Checkpoint
) -> Generator[None, list[WeightSpec], list[WeightSpec]]:
    from engine.loading.dense import DenseSpec

    claims = yield
    return claims or [DenseSpec(module, checkpoint)]
