"""bitsandbytes' 4-bit formats, read from its checkpoints or made while loading. It need not be installed."""

from collections.abc import Mapping
from typing import Any

from engine.plugin import Checkpoint, Module, PluginInfo, Settings, WeightSpec, hookimpl
from engine_bitsandbytes.config import BITSANDBYTES, BitsAndBytesOptions


@hookimpl
def engine_plugin_info() -> PluginInfo:
    return PluginInfo(
        api_version=1,
        summary="bitsandbytes: NF4 and FP4, as saved or quantized on load",
        options=BitsAndBytesOptions,
        provides=(BITSANDBYTES,),
    )


@hookimpl
def engine_amend_config(entries: Mapping[str, Any]) -> dict[str, Any] | None:
    """The oldest checkpoints name no method."""
    stated = entries.get("quantization_config")
    if isinstance(stated, dict) and (stated.get("load_in_4bit") or stated.get("load_in_8bit")):
        return {"quantization_config": {"quant_method": BITSANDBYTES.name} | stated}
    return None


@hookimpl
def engine_load_weight(module: Module, checkpoint: Checkpoint, settings: Settings) -> WeightSpec | None:
    from engine_bitsandbytes.claims import claim

    return claim(module, checkpoint, settings)
