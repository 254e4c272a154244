"""A plan as people read it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from engine.plugin.plan import HostWeights, Plan

# What sixteen lanes carry from locked memory. The first is measured, and each generation before has half.
_LINK_BYTES_PER_SECOND = {"PCIe 5": 54e9, "PCIe 4": 27e9, "PCIe 3": 13.5e9}


def describe_plan(plan: Plan) -> str:
    num_layers = sum(group.num_layers for group in plan.cache_groups)
    context = f"{plan.max_model_len:,} tokens, of the model's {plan.model_max_len:,}"
    context_bytes = plan.blocks_needed(plan.max_model_len) * plan.block_bytes
    devices = "CPU processes" if plan.device == "cpu" else "GPUs"
    is_split = plan.parallelism.ranks_per_replica > 1
    place = "a copy's devices" if is_split else "each device" if plan.ranks else "the device"
    rounded = f" in {plan.kv_dtype}" if plan.kv_dtype != plan.dtype else ""
    states = f"{format_bytes(plan.all_state_bytes)}: {plan.num_states:,} of {format_bytes(plan.state_bytes)}"
    drafts = f"up to {plan.max_draft_tokens} tokens, from {plan.draft_source}"
    lines = [
        ("Model", f"{plan.model} ({plan.architecture})"),
        ("Device", f"{plan.device}, {plan.dtype}, {plan.kernels} kernels"),
        *([("Layout", plan.parallelism.describe(devices))] if plan.ranks else ()),
        ("Weights", _list_bytes(plan.formats)),
        *(_describe_placement(plan, plan.host_weights) if plan.host_weights else ()),
        *(("Reserved", f"{name} {format_bytes(nbytes)}") for name, nbytes in plan.reserved.items()),
        ("Activations", format_bytes(plan.activation_bytes)),
        ("KV cache", f"{format_bytes(plan.kv_bytes)}: {plan.kv_tokens:,} tokens{rounded}"),
        *([("States", f"{states}, for sequences and snapshots")] if plan.num_states else ()),
        ("In all", f"{format_bytes(plan.device_bytes)} on {place}"),
        *_describe_ranks(plan.ranks),
        *(
            ("Window", f"{group.num_layers} of {num_layers} layers keep the last {group.window:,} tokens")
            for group in plan.cache_groups
            if group.window
        ),
        ("Context", f"{context}; a full one takes {format_bytes(context_bytes)} of the cache"),
        ("Step", f"up to {plan.max_num_batched_tokens:,} tokens of {plan.max_num_seqs:,} sequences"),
        *([("Drafts", drafts)] if plan.max_draft_tokens else ()),
        *(_describe_link(plan.host_weights) if plan.host_weights and plan.device != "cpu" else ()),
        *(_describe_cpu_share(plan.host_weights) if plan.host_weights else ()),
        ("Features", ", ".join(plan.features) or "none"),
        *(("Switched off", f"{name}, because {why}") for name, why in plan.fallbacks.items()),
    ]
    return "\n".join(f"{label:<13}{text}" for label, text in lines)


def _describe_ranks(ranks: Sequence[Plan]) -> Iterator[tuple[str, str]]:
    for number, plan in enumerate(ranks):
        layout, rank = plan.parallelism, plan.rank
        parts = {"weights": plan.device_weight_bytes, **plan.reserved}
        parts |= {"activations": plan.activation_bytes, "KV cache": plan.kv_bytes}
        parts |= {"states": plan.all_state_bytes} if plan.num_states else {}
        role = [
            *([f"replica {rank.replica}"] if layout.data > 1 else []),
            describe_layers(plan),
            *([f"part {rank.part + 1} of {layout.tensor}"] if layout.tensor > 1 else []),
        ]
        on_host = f"; {format_bytes(plan.offloaded_bytes)} on the host" if plan.host_weights else ""
        memory = f"{format_bytes(plan.device_bytes)} on {plan.device} ({_list_bytes(parts)}){on_host}"
        yield f"  rank {number}", f"{', '.join(role)}: {memory}"


def _describe_placement(plan: Plan, host_weights: HostWeights) -> Iterator[tuple[str, str]]:
    resident, saved = (
        plan.weight_bytes - plan.offloaded_bytes,
        plan.weight_bytes - plan.device_weight_bytes,
    )
    yield "  on host", f"{format_bytes(plan.offloaded_bytes)}: {_list_bytes(host_weights.host_bytes)}"
    yield "  on device", f"{format_bytes(resident)}, and {format_bytes(host_weights.buffer_bytes)} of buffers"
    if host_weights.stand_in_bytes:
        yield "  to draft", f"{format_bytes(host_weights.stand_in_bytes)} more on the device"
    yield "  net saving", "none, in a CPU's one memory" if plan.device == "cpu" else format_bytes(saved)


def _describe_link(host_weights: HostWeights) -> Iterator[tuple[str, str]]:
    cases = {"one token": host_weights.token_link_bytes, "a full step": host_weights.step_link_bytes}
    if host_weights.token_link_bytes == host_weights.step_link_bytes:
        cases = {"each step": host_weights.step_link_bytes}
    for case, nbytes in cases.items():
        if nbytes:
            rates = [f"{rate / nbytes:,.1f} over {name}" for name, rate in _LINK_BYTES_PER_SECOND.items()]
            yield "Link", f"{format_bytes(nbytes)} for {case}, so steps/s are {', '.join(rates)} (x16)"


def describe_layers(plan: Plan) -> str:
    return f"layers {plan.first_layer}-{plan.first_layer + plan.num_layers - 1}"


def _describe_cpu_share(host_weights: HostWeights) -> Iterator[tuple[str, str]]:
    shares = [f"{share:.0%} for {size}" for size, share in host_weights.cpu_shares.items()]
    if shares:
        shares[0] += " token" if next(iter(host_weights.cpu_shares)) == 1 else " tokens"
        yield "CPU's share", f"{', '.join(shares)}; {host_weights.cpu_remark}"
    elif host_weights.cpu_remark:
        yield "CPU's share", host_weights.cpu_remark


def _list_bytes(parts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {format_bytes(nbytes)}" for name, nbytes in parts.items())


def format_bytes(nbytes: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20)):
        if nbytes >= size:
            return f"{nbytes / size:,.2f} {unit}"
    return f"{nbytes / 2**10:.1f} KiB"
