"""The kernel toolkit that models and formats share. Provisional: it may change between releases."""

from engine.kernels.interface import Activation, Kernels, load_kernels
from engine.kernels.layout import PagedCache, TokenLayout
from engine.kernels.operands import HeadNorms, Rotation, Routing

__all__ = [
    "Activation",
    "HeadNorms",
    "Kernels",
    "PagedCache",
    "Rotation",
    "Routing",
    "TokenLayout",
    "load_kernels",
]
