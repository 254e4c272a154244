"""Plans of several ranks: what those of a replica must agree on, and how they add up."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from engine.plugin import HostWeights, Plan


def agree(plan: Plan, all_plans: Sequence[Plan]) -> Plan:
    """A replica's ranks run the same steps, with the same page tables, padded to the same graphs."""
    return replace(
        plan,
        features=tuple(name for name in plan.features if all(name in each.features for each in all_plans)),
        fallbacks={name: reason for each in all_plans for name, reason in each.fallbacks.items()},
        max_num_seqs=min(each.max_num_seqs for each in all_plans),
        max_num_batched_tokens=min(each.max_num_batched_tokens for each in all_plans),
        max_chunk_tokens=min(each.max_chunk_tokens for each in all_plans),
        max_model_len=min(each.max_model_len for each in all_plans),
        num_blocks=min(each.num_blocks for each in all_plans),
        num_states=min(each.num_states for each in all_plans),
        max_draft_tokens=min(each.max_draft_tokens for each in all_plans),
        is_link_bound=any(each.is_link_bound for each in all_plans),
    )


def combine(ranks: Sequence[Plan]) -> Plan:
    """Of one replica, or of a whole engine, which admits only what every replica can serve."""
    first = ranks[0]
    if first.parallelism.num_ranks == 1:
        return first
    replica = ranks[: first.parallelism.ranks_per_replica]
    devices = dict.fromkeys(each.device for each in ranks)
    return replace(
        agree(first, ranks),
        device=",".join(devices).replace(",cuda:", ","),
        draft_source=" or ".join(dict.fromkeys(each.draft_source for each in ranks)),
        formats=add_up(each.formats for each in replica),
        reserved=add_up(each.reserved for each in replica),
        activation_bytes=sum(each.activation_bytes for each in replica),
        block_bytes=sum(each.block_bytes for each in replica),
        state_bytes=sum(each.state_bytes for each in replica),
        host_weights=_combine_host_weights(replica),
        num_layers=replica[-1].first_layer + replica[-1].num_layers,
        ranks=tuple(ranks),
    )


def _combine_host_weights(ranks: Sequence[Plan]) -> HostWeights | None:
    """Each rank has a link of its own. A step waits for the busiest of each stage in turn."""
    stages: dict[int, list[HostWeights]] = {}
    for plan in ranks:
        if plan.host_weights:
            stages.setdefault(plan.rank.stage, []).append(plan.host_weights)
    if not (entries := [each for own in stages.values() for each in own]):
        return None
    link_bytes = sum(each.token_link_bytes for each in entries)
    return HostWeights(
        feature=entries[0].feature,
        host_bytes=add_up(each.host_bytes for each in entries),
        buffer_bytes=sum(each.buffer_bytes for each in entries),
        token_link_bytes=sum(max(each.token_link_bytes for each in own) for own in stages.values()),
        step_link_bytes=sum(max(each.step_link_bytes for each in own) for own in stages.values()),
        stand_in_bytes=sum(each.stand_in_bytes for each in entries),
        cpu_shares={
            size: sum(each.cpu_share(size) * each.token_link_bytes for each in entries) / link_bytes
            for size in sorted({size for each in entries for size in each.cpu_shares})
        },
        cpu_remark=max(entries, key=lambda each: (bool(each.cpu_shares), bool(each.cpu_remark))).cpu_remark,
    )


def add_up(parts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for part in parts:
        total.update(part)
    return dict(total)
