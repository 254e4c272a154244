"""Records a call as launches alone, which any thread can then run with no Python and no GIL.

Unlike a `Recording`, a job has no memory of its own. All that its call allocates comes from an *arena* that
the jobs share, so a GPU that maps the arena can write their inputs and read their results in place.
"""

import math
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from engine.kernels.cpu.atomics import call_c
from engine.kernels.cpu.codegen import inlined
from engine.kernels.cpu.launch import ENTRY, Kernel, Workspace, launching_in
from engine.kernels.cpu.pointers import Floats, longs_at
from engine.kernels.cpu.recording import ALLOCATIONS, Interceptor, is_view
from engine.kernels.cpu.squad import Squad
from engine.kernels.cpu.tensors import FLOAT, address
from engine.kernels.cpu.vector_math import copy
from engine.kernels.cpu.workers import Worker, claim, squad_size

__all__ = ["Arena", "Job", "JobRecorder", "UnrecordableError", "run_job"]

_ALIGNMENT = 256


class UnrecordableError(Exception):
    """The call computes with torch, or needs more than the arena."""


class Arena:
    """Gives out bytes from the start on."""

    def __init__(self, memory: Tensor) -> None:
        self.memory, self._used_bytes = memory, 0

    def take(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        start, nbytes = self._used_bytes, math.prod(shape) * dtype.itemsize
        if start + nbytes > len(self.memory):
            raise UnrecordableError("its temporaries are too large")
        self._used_bytes += nbytes + -nbytes % _ALIGNMENT
        return self.memory[start : start + nbytes].view(dtype).view(tuple(shape))


class Job:
    def __init__(self, squad: Squad, launches: "array[int]", output: Tensor, scratch: Tensor) -> None:
        self.output = output
        """In the arena, and so only until the next job runs."""
        self._squad, self._launches, self._scratch = squad, launches, scratch
        with launching_in(notes := _Notes()):
            self.run()
        self._leading = notes.launches

    def run(self) -> None:
        self._squad.lead(self._launches, address(self.output, FLOAT), self.output.numel())

    @property
    def address(self) -> int:
        """What `run_job` takes. It holds for as long as the job lives."""
        return self._leading.buffer_info()[0]


@inlined
def run_job(address: int) -> None:
    """`Job.run`, for a kernel."""
    call_c(longs_at(address)[ENTRY], (0, 1, address))


class JobRecorder:
    """Its jobs share their scratch too, so they must run one at a time."""

    def __init__(self, squad: Squad) -> None:
        self._squad, self._notes = squad, _Notes()

    def record(self, call: Callable[[], Tensor], arena: Arena) -> Job:
        """Compiles its kernels, and runs none. Besides those, it may only allocate, view and join columns."""
        notes, token = self._notes, squad_size.set(self._squad.size)
        try:
            with launching_in(notes):
                # Kernels make their tables and reserve their scratch the first time.
                call()
                first_slot = len(notes.launches)
                with _InArena(arena):
                    output = call()
            if not (is_view(output, arena.memory) and output.is_contiguous()):
                raise UnrecordableError("no kernel writes its result")
            return Job(self._squad, notes.launches[first_slot:], output, notes.scratch)
        finally:
            squad_size.reset(token)
            del notes.launches[:]


class _Notes(Workspace):
    def __init__(self) -> None:
        super().__init__()
        self.launches = array("q")

    def launch(self, entry: int, workers: int) -> None:
        self.launches.extend([*self.frame, entry, workers])


class _InArena(Interceptor):
    def __init__(self, arena: Arena) -> None:
        super().__init__()
        self._arena = arena

    def __torch_dispatch__(self, operation: Any, classes: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = operation.overloadpacket.__name__, operation(*args, **(kwargs or {}))
        if name in ALLOCATIONS and result.is_contiguous():
            return self._arena.take(result.shape, result.dtype)
        if name == "cat" and args[1:] == (1,) and result.ndim == 2 and not kwargs and _are_floats(args[0]):
            return _join_columns(self._arena.take(result.shape, FLOAT), args[0])
        if operation._schema.is_mutable or not operation.is_view or not is_view(result, args):
            raise UnrecordableError(f"it needs torch's {name}")
        return result


def _are_floats(parts: Sequence[Tensor]) -> bool:
    return all(part.dtype is FLOAT and part.is_contiguous() for part in parts)


def _join_columns(out: Tensor, parts: Sequence[Tensor]) -> Tensor:
    place = out.data_ptr()
    for part in parts:
        _place_rows(1, place, out.shape[1], address(part, FLOAT), *part.shape)
        place += part.shape[1] * FLOAT.itemsize
    return out


@Kernel
def _place_rows(worker: Worker, out: Floats, stride: int, part: Floats, rows: int, columns: int) -> None:
    for row in claim(worker, rows):
        copy(out + row * stride, part + row * columns, columns)
