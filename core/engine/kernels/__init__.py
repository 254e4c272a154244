"""The kernel toolkit that models and formats share. Provisional: it may change between releases.

Plugins may use what an `__all__` lists, here and in the modules below that have one.
"""

from engine.kernels.integers import IntLayout, Tensors
from engine.kernels.interface import Activation, Kernels, load_kernels
from engine.kernels.layout import PagedCache, TokenLayout
from engine.kernels.operands import HeadNorms, Rotation, Routing
from engine.kernels.recurrence import DeltaRule, StateCache

__all__ = [
    "Activation",
    "DeltaRule",
    "HeadNorms",
    "IntLayout",
    "Kernels",
    "PagedCache",
    "Rotation",
    "Routing",
    "StateCache",
    "Tensors",
    "TokenLayout",
    "load_kernels",
]
