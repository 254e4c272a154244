"""The kernel toolkit that models and formats share. Provisional: it may change between releases."""

from engine.kernels.interface import Activation, Kernels, load_kernels
from engine.kernels.layout import PagedCache, TokenLayout

__all__ = ["Activation", "Kernels", "PagedCache", "TokenLayout", "load_kernels"]
