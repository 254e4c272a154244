"""Records a call's work and repeats it on the same memory, as a CUDA graph does.

Every matrix product sweeps the interpreter out of the processor's caches, so at a few tokens the Python
between kernels takes a quarter of a step.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from engine.kernels.cpu.launch import recorded_launches

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


class Recording:
    """The call may compute only through torch's operations and these kernels, and read no result itself."""

    def __init__(self, call: Callable[[], Tensor]) -> None:
        self._steps: list[Callable[[], object]] = []
        # Steps hold raw addresses, so nothing that the call allocated may be freed.
        self._memory: list[object] = []
        with recorded_launches(self._steps, self._memory), _TorchRecorder(self._steps, self._memory):
            self.output = call()

    def replay(self) -> None:
        for step in self._steps:
            step()


class _TorchRecorder(TorchDispatchMode):
    def __init__(self, steps: list[Callable[[], object]], memory: list[object]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._steps, self._memory = steps, memory

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        again = partial(operation, *args, **(kwargs or {}))
        result = again()
        self._memory.append(result)
        if operation._schema.is_mutable:
            self._steps.append(again)
        elif operation.overloadpacket.__name__ not in _ALLOCATIONS and not _is_view(result, args):
            self._steps.append(partial(_recompute, _tensors(result), again))
        return result


def _tensors(value: object) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def _is_view(result: object, arguments: object) -> bool:
    sources = {tensor.untyped_storage().data_ptr() for tensor in _tensors(arguments)}
    return all(tensor.untyped_storage().data_ptr() in sources for tensor in _tensors(result))


def _recompute(outputs: list[Tensor], operation: Callable[[], object]) -> None:
    for output, fresh in zip(outputs, _tensors(operation()), strict=True):
        output.copy_(fresh)
