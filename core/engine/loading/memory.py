"""The share of a device that an engine may take, and how much of that is left for the KV cache."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace

from engine.errors import InsufficientMemoryError
from engine.loading.devices import DRIVER_BYTES
from engine.loading.state_slots import count_states, least_states, useful_states
from engine.plugin import CoreOptions, Plan, format_bytes

# The host's memory is shared with everything else, so unless told otherwise the cache takes little of it.
_CPU_KV_BYTES = 4 * 2**30
# Other programs on a card get room to grow.
_MOST_OF_FREE = 0.92
# More of a card than a desktop alone holds.
_CROWDED_SHARE = 0.05
USEFUL_CONTEXT = 4096
"""Where `max_model_len` is unset, weights make room for this many tokens."""


def wanted_context(plan: Plan, options: CoreOptions) -> int:
    return options.max_model_len or min(plan.max_model_len, USEFUL_CONTEXT)


def room_for_weights(plan: Plan, options: CoreOptions, total_bytes: int, free_bytes: int) -> int:
    if size_setting(options) == "kv_cache_memory_bytes":
        cache_bytes = options.kv_cache_memory_bytes or 0
    else:
        num_blocks = options.num_gpu_blocks_override or plan.blocks_needed(wanted_context(plan, options))
        cache_bytes = num_blocks * plan.block_bytes + useful_states(plan, options) * plan.state_bytes
    return room_beside_steps(plan, options, total_bytes, free_bytes) - cache_bytes


def room_beside_steps(plan: Plan, options: CoreOptions, total_bytes: int, free_bytes: int) -> int:
    others = sum(plan.reserved.values()) + plan.activation_bytes
    return _budget(_share(plan, options), total_bytes, free_bytes) - others


def size_kv_cache(
    plan: Plan,
    options: CoreOptions,
    total_bytes: int,
    free_bytes: int,
    advise: Callable[[], Sequence[str]] = tuple,
) -> Plan:
    """The plan with its KV cache and context length fitted to a device that had this much memory free."""
    setting, share = size_setting(options), _share(plan, options)
    budget_bytes = _budget(share, total_bytes, free_bytes)
    spare_bytes = budget_bytes - plan.fixed_bytes - plan.activation_bytes
    needed_blocks = plan.blocks_needed(options.max_model_len or 2)
    plan = _divide_cache(plan, options, spare_bytes)
    num_blocks = plan.num_blocks

    if num_blocks < needed_blocks:
        wanted = f"max_model_len={options.max_model_len}" if options.max_model_len else "one request"
        states = f" beside {format_bytes(plan.all_state_bytes)} of states" if plan.num_states else ""
        raise InsufficientMemoryError(
            f"{setting} gives a KV cache for {_longest_sequence(plan, num_blocks)} tokens, but {wanted} "
            f"needs {needed_blocks} blocks ({format_bytes(needed_blocks * plan.block_bytes)}){states}. "
            f"Raise it{', or lower max_model_len' if options.max_model_len else ''}."
        )
    if plan.cache_bytes > spare_bytes:
        held = f"{format_bytes(total_bytes - max(free_bytes, 0))} of {format_bytes(total_bytes)}"
        where = "cpu" if plan.device == "cpu" else f"{plan.device}, where the driver and others hold {held}"
        error = _explain_shortfall(plan, budget_bytes, where, setting, advise())
        if least_states(plan, options) > 1 and "num_state_slots" not in error:
            error += ", or lower num_state_slots"
        if free_bytes + DRIVER_BYTES < min(share, 1 - _CROWDED_SHARE) * total_bytes:
            error += f", or close the programs that hold {format_bytes(total_bytes - free_bytes)} of it"
        elif share < 1 and free_bytes > 0:
            error += f", or raise gpu_memory_utilization (now {share})"
        raise InsufficientMemoryError(f"{error}.")
    max_model_len = options.max_model_len or _longest_sequence(plan, num_blocks)
    max_num_seqs = min(plan.max_num_seqs, plan.num_states or plan.max_num_seqs)
    return replace(plan, max_model_len=max_model_len, max_num_seqs=max_num_seqs)


def _divide_cache(plan: Plan, options: CoreOptions, spare_bytes: int) -> Plan:
    """Between states and blocks. Neither gets less than it needs, unless an option says so."""
    cache_bytes = min(_CPU_KV_BYTES, spare_bytes // 2) if plan.device == "cpu" else spare_bytes
    wanted_blocks = options.num_gpu_blocks_override or plan.blocks_needed(wanted_context(plan, options))
    is_sized = size_setting(options) == "kv_cache_memory_bytes"
    cache_bytes = (options.kv_cache_memory_bytes or 0) if is_sized else cache_bytes
    num_states = count_states(plan, options, cache_bytes, wanted_blocks * plan.block_bytes)
    # A stage may have no layer with keys and values.
    num_blocks = max(cache_bytes - num_states * plan.state_bytes, 0) // max(plan.block_bytes, 1)
    if not is_sized:
        num_blocks = max(num_blocks, plan.blocks_needed(options.max_model_len or 2))
    return replace(plan, num_blocks=options.num_gpu_blocks_override or num_blocks, num_states=num_states)


def _share(plan: Plan, options: CoreOptions) -> float:
    return 1 if size_setting(options) or plan.device == "cpu" else options.gpu_memory_utilization


def _budget(share: float, total_bytes: int, free_bytes: int) -> int:
    return int(min(share * total_bytes, max(share, _MOST_OF_FREE) * free_bytes))


def _longest_sequence(plan: Plan, num_blocks: int) -> int:
    """Up to the plan's `max_model_len`."""
    return bisect_right(range(1, plan.max_model_len + 1), num_blocks, key=plan.blocks_needed)


def size_setting(options: CoreOptions) -> str | None:
    """The option that sets the cache's size, if one does."""
    return next(
        (name for name in ("num_gpu_blocks_override", "kv_cache_memory_bytes") if getattr(options, name)),
        None,
    )


def _explain_shortfall(
    plan: Plan, budget_bytes: int, where: str, setting: str | None, advice: Sequence[str]
) -> str:
    fitting_blocks = (budget_bytes - plan.device_bytes + plan.kv_bytes) // max(plan.block_bytes, 1)
    if fitting_blocks > 0:
        num_tokens = fitting_blocks * plan.block_size if setting else _longest_sequence(plan, fitting_blocks)
        fix = f"lower {setting or 'max_model_len'} ({num_tokens} tokens would fit)"
    elif plan.num_states > 1 and plan.device_bytes - plan.all_state_bytes + plan.state_bytes <= budget_bytes:
        fix = "lower num_state_slots"
    elif plan.fixed_bytes < budget_bytes:
        fix = "lower max_num_batched_tokens and max_num_seqs"
    else:
        more_cards = ", or split it over more GPUs with tensor_parallel_size or pipeline_parallel_size"
        fix = "use a smaller model" + ("" if plan.device == "cpu" else more_cards)
    if plan.reserved and plan.device_weight_bytes < budget_bytes:
        fix += f", or lower the limits of {' and '.join(plan.reserved)}"
    reserved = "".join(f"{format_bytes(nbytes)} for {name}, " for name, nbytes in plan.reserved.items())
    reserved += f"{format_bytes(plan.all_state_bytes)} for states, " if plan.num_states else ""
    elsewhere = (
        f" and buffers (with {format_bytes(plan.offloaded_bytes)} on the host)" if plan.host_weights else ""
    )
    fix = ", or ".join([*advice, fix])
    return (
        f"{plan.model} needs {format_bytes(plan.device_weight_bytes)} for weights{elsewhere}, {reserved}"
        f"{format_bytes(plan.activation_bytes)} for activations and {format_bytes(plan.kv_bytes)} for the "
        f"KV cache, but {format_bytes(max(budget_bytes, 0))} is available on {where}. To run, {fix}"
    )
