"""Ways of seeing what a format does: what it reads, what it allocates, and when it waits for the device."""

from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from engine.plugin import Checkpoint, Feature, Index, PluginInfo, TensorInfo, Weight, hookimpl
from engine.plugin.hooks import API_VERSION

_READING = {"__bool__", "__float__", "__index__", "__int__", "cpu", "item", "numpy", "tolist"}
_COMPARING = {"allclose", "equal"}
_SHAPED_BY_VALUES = {"argwhere", "bincount", "masked_select", "nonzero", "unique", "unique_consecutive"}
_ARENA_BYTES = 1 << 24


class Meddler:
    """A plugin that counts the bytes read from the checkpoint, and may alter its headers or add features."""

    def __init__(
        self,
        alter: Callable[[dict[str, TensorInfo]], object] | None = None,
        features: tuple[Feature, ...] = (),
    ) -> None:
        self._alter, self._features = alter, features
        self.bytes_read = 0

    @hookimpl
    def engine_plugin_info(self) -> PluginInfo:
        return PluginInfo(api_version=API_VERSION, provides=self._features)

    @hookimpl(wrapper=True)
    def engine_open_checkpoint(self) -> Generator[None, Checkpoint, Checkpoint]:
        checkpoint = yield
        list_tensors, read_part = checkpoint.list_tensors, checkpoint.read_part

        def list_altered() -> dict[str, TensorInfo]:
            listing = list_tensors()
            if self._alter:
                self._alter(listing)
            return listing

        def read_counted(name: str, index: Index, device: torch.device) -> Tensor:
            tensor = read_part(name, index, device)
            self.bytes_read += tensor.nbytes
            return tensor

        vars(checkpoint).update(list_tensors=list_altered, read_part=read_counted)
        return checkpoint


class Temporaries(TorchDispatchMode):
    """Adds up the bytes that torch's operations compute into new memory."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.nbytes = 0

    def __torch_dispatch__(self, operation: Any, classes: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        if "empty" not in operation.__name__:
            given = {each.untyped_storage().data_ptr() for each in _tensors((args, kwargs))}
            new = [each for each in _tensors(result) if each.untyped_storage().data_ptr() not in given]
            self.nbytes += sum(each.nbytes for each in new)
        return result


class Waits(TorchFunctionMode):
    """Lists the calls on the device's tensors that, if it is a GPU, wait for a result."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device_type = device.type
        self.calls: list[str] = []

    def __torch_function__(self, function: Any, classes: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        has_mask = name == "__getitem__" and any(index.dtype == torch.bool for index in _tensors(args[1]))
        finds_places = name == "where" and len(args) == 1 and not kwargs
        reads = has_mask or finds_places or name in _READING | _COMPARING | _SHAPED_BY_VALUES
        if reads and any(each.device.type == self._device_type for each in _tensors((args, kwargs))):
            self.calls.append(name)
        return function(*args, **(kwargs or {}))


def holds_tensor(value: object) -> bool:
    """Whether there is a tensor in it, in its items or in its attributes."""
    return any(
        isinstance(leaf, Tensor)
        or (not callable(leaf) and any(map(holds_tensor, getattr(leaf, "__dict__", {}).values())))
        for leaf in tree_leaves(value)
    )


def _tensors(value: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def apply_as_job(weight: Weight, x: Tensor) -> Tensor:
    """As offload has the CPU do it: recorded on other values, and repeated without Python."""
    from engine.kernels.cpu.jobs import Arena, JobRecorder, UnrecordableError
    from engine.kernels.cpu.squad import Squad

    arena = Arena(torch.empty(_ARENA_BYTES, dtype=torch.uint8, device="cpu"))
    place = arena.take(x.shape, x.dtype).zero_()
    with closing(Squad(2)) as squad:
        try:
            job = JobRecorder(squad).record(partial(weight.apply, place), arena)
        except UnrecordableError:
            # Offload would stream this one. Another of its format may differ only in needing no torch.
            return weight.apply(x)
        place.copy_(x)
        job.run()
    return job.output
