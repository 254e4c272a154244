"""Two products that add every row's own adapter to a site's output, for each of the engine's kernel sets."""

import importlib
from typing import Protocol, cast

from torch import Tensor

from engine_lora.kernels.operands import Bank, Rows

_MODULES = {"torch": "reference", "triton": "gpu", "numba": "cpu"}


class Kernels(Protocol):
    """Tensors are contiguous. At a grouped site, a *row* is a pair of a token and an expert."""

    def tile_rows(self, num_rows: int) -> int:
        """The width of `Rows.tiles`, at most 128."""

    def shrink(self, x: Tensor, bank: Bank, rows: Rows) -> Tensor:
        """Each row times its `down` matrices, in a form that only `expand` reads. `x` may be token ids."""

    def expand(self, out: Tensor, shrunk: Tensor, bank: Bank, rows: Rows) -> None:
        """Make each segment of each row `(out + shrunk @ up + bias) * (1 + gain)`, in place."""


def load_kernels(name: str) -> Kernels:
    return cast(Kernels, importlib.import_module(f"{__name__}.{_MODULES[name]}"))
