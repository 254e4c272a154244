"""The products that add every row's own adapter to a site's output, for each of the engine's kernel sets."""

import importlib
from collections.abc import Callable
from typing import Protocol, cast

from torch import Tensor

from engine_lora.kernels.operands import Bank, Rows

_MODULES = {"torch": "reference", "triton": "gpu", "numba": "cpu"}


class Kernels(Protocol):
    """Tensors are contiguous. At a grouped site, a *row* is a pair of a token and an expert."""

    def tile_rows(self, num_rows: int) -> int:
        """The width of `Rows.tiles`, at most 128."""

    def adapt(self, base: Callable[[], Tensor], x: Tensor, bank: Bank, rows: Rows) -> Tensor:
        """Each segment of each row as `(base() + x @ down.T @ up + bias) * (1 + gain)`, in `base()`'s memory.

        `x` may be token ids. `base` is called once, at the moment that suits the device.
        """


def load_kernels(name: str) -> Kernels:
    return cast(Kernels, importlib.import_module(f"{__name__}.{_MODULES[name]}"))
