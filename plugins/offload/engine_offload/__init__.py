"""Keeps weights of any format in host memory, and brings them to the device as each step needs them."""

from dataclasses import replace

from engine.plugin import Outline, Placement, Plan, PluginInfo, Room, Settings, format_bytes, hookimpl
from engine_offload.options import CPU_COMPUTE, GIB, OFFLOAD, OffloadOptions
from engine_offload.policy import Policy


@hookimpl
def engine_plugin_info() -> PluginInfo:
    summary = "Keeps weights in host memory: streams layers, caches experts, and has the CPU help"
    return PluginInfo(api_version=1, summary=summary, options=OffloadOptions, provides=(OFFLOAD, CPU_COMPUTE))


@hookimpl
def engine_place_weights(outline: Outline, plan: Plan, room: Room, settings: Settings) -> Placement | None:
    if OFFLOAD.name not in plan.features:
        return None
    options = settings[OffloadOptions]
    policy = Policy(outline, room, options.expert_cache_gb)
    if options.cpu_offload_gb == "auto":
        arrangement = policy.to_save(plan.weight_bytes - room.device_bytes)
    else:
        arrangement = policy.within(options.cpu_offload_gb)
    if CPU_COMPUTE.name not in plan.features:
        return arrangement
    return replace(arrangement, cpu_share=options.cpu_compute_share, is_cut=plan.parallelism.tensor > 1)


@hookimpl
def engine_advise_on_memory(
    outline: Outline, plan: Plan, room: Room, settings: Settings
) -> dict[str, str] | None:
    options, missing_bytes = settings[OffloadOptions], plan.weight_bytes - room.device_bytes
    if missing_bytes <= 0:
        return None
    for cache_gib, verb in (options.expert_cache_gb, "set"), (0, "unset expert_cache_gb and set"):
        if gib := Policy(outline, room, cache_gib).gib_to_save(missing_bytes):
            remark = "" if options.cpu_offload_gb == "auto" else " (or 'auto')"
            if gib * GIB > room.host_bytes:
                remark = f" on a host with room (this one has {format_bytes(room.host_bytes)})"
            return {OFFLOAD.name: f"{verb} cpu_offload_gb={gib}{remark}"}
    return None
