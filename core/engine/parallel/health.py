"""Whether an engine can serve, and what has become of its workers."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, TypeAlias, get_args

State: TypeAlias = Literal["ready", "recovering", "failed", "closed"]


@dataclass(frozen=True)
class Fault:
    cause: str
    time: datetime


@dataclass(frozen=True)
class Health:
    state: State
    """That of the replica which is best off."""
    restarts: int
    first_fault: Fault | None
    last_fault: Fault | None
    replicas: int
    ready_replicas: int


def combine_health(replicas: Sequence[Health]) -> Health:
    faults = [fault for each in replicas for fault in (each.first_fault, each.last_fault) if fault]
    faults.sort(key=lambda fault: fault.time)
    return Health(
        min((each.state for each in replicas), key=get_args(State).index),
        sum(each.restarts for each in replicas),
        faults[0] if faults else None,
        faults[-1] if faults else None,
        len(replicas),
        sum(each.ready_replicas for each in replicas),
    )


def explain_failure(health: Health) -> str:
    first, last = health.first_fault, health.last_fault
    assert first and last
    latest = "" if last.cause == first.cause else f" The last: {last.cause}"
    return f"The engine has given up, past max_worker_restarts. The first cause: {first.cause}{latest}"
