"""Records a call's work and repeats it on the same memory, as a CUDA graph does.

Every matrix product sweeps the interpreter out of the processor's caches, so at a few tokens the Python
between kernels takes a quarter of a step.
"""

import ctypes
from array import array
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from engine.kernels.cpu.atomics import call_c
from engine.kernels.cpu.launch import (
    ENTRY,
    LAUNCH_SLOTS,
    WORKERS,
    Kernel,
    Workspace,
    launching_in,
    parallel_for,
)
from engine.kernels.cpu.pointers import Longs
from engine.kernels.cpu.workers import CLAIMED, FINISHED, REJECTED, Worker, reject

ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_PARALLEL_FOR = ctypes.cast(parallel_for, ctypes.c_void_p).value or 0


class Recording:
    """The call may compute only through torch's operations and these kernels, and read no result itself."""

    def __init__(self, call: Callable[[], Tensor]) -> None:
        self._tape = _Tape()
        with launching_in(self._tape), _TorchRecorder(self._tape):
            self.output = call()
        # Replaying nothing compiles the loop, which a request must not wait for.
        _Launches()()

    def replay(self) -> None:
        for step in self._tape.steps:
            step()


class _Launches:
    """Consecutive launches, repeated without returning to Python."""

    def __init__(self) -> None:
        self.table = array("q")

    def __call__(self) -> None:
        address, size = self.table.buffer_info()
        _repeat(1, _PARALLEL_FOR, address, size // LAUNCH_SLOTS)


class _Tape(Workspace):
    """Its scratch is its own, because a recording may be replayed on any thread."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Callable[[], object]] = []
        # Launches hold raw addresses, so nothing that the call allocated may be freed.
        self.memory: list[object] = []

    def launch(self, entry: int, workers: int) -> None:
        if not (self.steps and isinstance(launches := self.steps[-1], _Launches)):
            self.steps.append(launches := _Launches())
        launches.table.extend([*self.frame, entry, workers])
        self.memory.append(self.scratch)
        super().launch(entry, workers)


class Interceptor(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing here is compiled, and importing torch's compiler to keep it out takes two seconds."""
        return False


class _TorchRecorder(Interceptor):
    def __init__(self, tape: _Tape) -> None:
        super().__init__()
        self._tape = tape

    def __torch_dispatch__(self, operation: Any, classes: Any, args: Any = (), kwargs: Any = None) -> Any:
        again = partial(operation, *args, **(kwargs or {}))
        result = again()
        self._tape.memory.append(result)
        if operation.namespace == "c10d":
            self._tape.steps.append(partial(_communicate, again))
        elif operation._schema.is_mutable:
            self._tape.steps.append(again)
        elif operation.overloadpacket.__name__ not in ALLOCATIONS and not is_view(result, args):
            self._tape.steps.append(partial(_recompute, _tensors(result), again))
        return result


def _tensors(value: object) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def is_view(result: object, arguments: object) -> bool:
    sources = {tensor.untyped_storage().data_ptr() for tensor in _tensors(arguments)}
    return all(tensor.untyped_storage().data_ptr() in sources for tensor in _tensors(result))


def _communicate(collective: Callable[[], Any]) -> None:
    """It works in place, and only starts the work."""
    *_, work = result if isinstance(result := collective(), tuple) else [result]
    work.wait()


def _recompute(outputs: list[Tensor], operation: Callable[[], object]) -> None:
    for output, fresh in zip(outputs, _tensors(operation()), strict=True):
        output.copy_(fresh)


@Kernel
def _repeat(worker: Worker, function: int, table: Longs, count: int) -> None:
    """Launched with one worker, which torch runs inline, so the launches within still get all threads."""
    for index in range(count):
        frame = table + index * LAUNCH_SLOTS
        frame[CLAIMED], frame[FINISHED], frame[REJECTED] = 0, 0, 0
        if call_c(function, (0, frame[WORKERS], 1, frame[ENTRY], frame)) or frame[REJECTED]:
            reject(worker)
            return
