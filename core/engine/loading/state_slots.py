"""How many states a model with linear attention gets. They and the KV cache take from the same memory."""

from engine.loading.capabilities import PREFIX_CACHING
from engine.plugin import CoreOptions, Plan

_USEFUL_SEQUENCES = 2
# One that conversations share, and one for the next turn.
_USEFUL_SNAPSHOTS = 2
# For conversations that wait for their next turn.
_IDLE_SNAPSHOTS = 64


def least_states(plan: Plan, options: CoreOptions) -> int:
    return plan.num_states and (options.num_state_slots or 1)


def useful_states(plan: Plan, options: CoreOptions) -> int:
    """Weights make room for this many."""
    num_snapshots = _USEFUL_SNAPSHOTS if PREFIX_CACHING.name in plan.features else 0
    useful = min(plan.max_num_seqs, _USEFUL_SEQUENCES) + num_snapshots
    return plan.num_states and (options.num_state_slots or useful)


def count_states(plan: Plan, options: CoreOptions, cache_bytes: int, needed_kv_bytes: int) -> int:
    """They get half of the cache, or as little as a quarter if that lets the context be longer."""
    if not plan.num_states or options.num_state_slots:
        return least_states(plan, options)
    most = plan.max_num_seqs
    if PREFIX_CACHING.name in plan.features:
        most += plan.max_num_seqs + _IDLE_SNAPSHOTS
    if not plan.state_bytes:
        # The other stages decide.
        return most
    context_bytes = plan.blocks_needed(plan.max_model_len) * plan.block_bytes
    share = min(max(cache_bytes - context_bytes, cache_bytes // 4), cache_bytes // 2)
    wanted = min(max(share // plan.state_bytes, useful_states(plan, options)), most)
    return max(min(wanted, (cache_bytes - needed_kv_bytes) // plan.state_bytes), 1)
