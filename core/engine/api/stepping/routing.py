"""Gives each request to the replica that would be done with it first, by its load and its cached prefixes."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from engine.api.request import Choice, Request
from engine.api.stepping.replica import Replica

# Most completions stop long before their limit, which may be the whole context.
_EXPECTED_TOKENS = 256


@dataclass
class _Load:
    replica: Replica
    num_sequences: int = 0
    num_tokens: int = 0
    """That it has yet to compute."""

    def add(self, choices: Sequence[Choice], num_cached: int = 0) -> None:
        self.num_sequences += len(choices)
        self.num_tokens += sum(min(each.max_len - len(each.token_ids), _EXPECTED_TOKENS) for each in choices)
        # The others share the first one's prompt.
        self.num_tokens += max(len(choices[0].token_ids) - choices[0].num_scheduled_tokens - num_cached, 0)

    @property
    def has_room(self) -> bool:
        """Requests that no replica could start soon stay in the queue, for whichever is free first."""
        return self.num_sequences < self.replica.plan.max_num_seqs


def route(queue: OrderedDict[Request, None], replicas: Sequence[Replica]) -> None:
    """From the front of the queue, for as long as a replica has room."""
    if len(replicas) == 1:
        while queue and replicas[0].is_open:
            replicas[0].add(queue.popitem(last=False)[0])
        return
    # Measuring a load takes time, which is not worth it for a replica that is plainly full.
    is_wanted = (each for each in replicas if each.is_open and len(each.requests) < each.plan.max_num_seqs)
    loads = [_measure(replica) for replica in is_wanted]
    while queue and (loads := [load for load in loads if load.has_room]):
        request, _ = queue.popitem(last=False)
        choices = request.unfinished_choices
        able = [load for load in loads if load.replica.plan.max_model_len >= choices[0].max_len] or loads
        offers = [(load.replica.scheduler.kv.count_reusable_tokens(choices[0]), load) for load in able]
        num_cached, load = min(offers, key=lambda offer: offer[1].num_tokens - offer[0])
        load.add(choices, num_cached)
        load.replica.add(request)


def _measure(replica: Replica) -> _Load:
    load = _Load(replica)
    for request in replica.requests:
        load.add(request.unfinished_choices)
    return load
