"""How the threads of one launch share out its tasks."""

from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from numba import types
from numba.core.imputils import RefType, iternext_impl
from numba.extending import intrinsic, lower_builtin, models, register_model

from engine.kernels.cpu.atomics import add
from engine.kernels.cpu.codegen import I64, Builder, Lowering, NumbaType, Value, inlined
from engine.kernels.cpu.pointers import Floats, Longs, PointerType

__all__ = ["Worker", "claim", "count_workers"]

CLAIMED, FINISHED, REJECTED = range(3)


class Worker(NamedTuple):
    """A kernel's first argument: one thread's view of the launch."""

    counters: Longs  # of claimed, finished and rejected tasks
    scratch: Floats  # its own, aligned to a cache line
    shared_scratch: Floats


squad_size: ContextVar[int] = ContextVar("squad_size", default=0)
"""While launches are recorded for a squad's threads rather than torch's, how many those are."""


def count_workers(work: int, least_each: int) -> int:
    """As many threads as have enough to do."""
    if work < 2 * least_each:
        return 1
    return min(squad_size.get() or torch.get_num_threads(), work // least_each)


@inlined
def claim(worker: Worker, count: int) -> Iterator[int]:
    """The tasks in `range(count)` that this thread reaches first, so a slow or busy core takes fewer."""
    tasks: Iterator[int] = _count_up(worker.counters + CLAIMED, count)
    return tasks


@inlined
def finish(worker: Worker) -> int:
    """Count a task as done, and return how many are. Their results are then visible to this thread."""
    earlier: int = add(worker.counters + FINISHED, 1)
    return earlier + 1


@inlined
def reject(worker: Worker) -> None:
    """Make the launch raise IndexError."""
    add(worker.counters + REJECTED, 1)


class _SharedRange(types.SimpleIteratorType):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("shared_range", types.int64)


@register_model(_SharedRange)
class _SharedRangeModel(models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: _SharedRange) -> None:
        super().__init__(manager, kind, [("counter", PointerType("int64")), ("end", types.int64)])


@intrinsic
def _count_up(typing: Any, counter: NumbaType, end: NumbaType) -> Lowering:
    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        return context.make_tuple(builder, signature.return_type, arguments)

    return _SharedRange()(counter, types.int64), emit


@lower_builtin("iternext", _SharedRange)
@iternext_impl(RefType.UNTRACKED)
def _next_task(context: Any, builder: Builder, signature: Any, arguments: Any, result: Any) -> None:
    counter, end = (builder.extract_value(arguments[0], field) for field in range(2))
    task = builder.atomic_rmw("add", counter, I64(1), "monotonic")
    result.set_valid(builder.icmp_signed("<", task, end))
    result.yield_(task)
