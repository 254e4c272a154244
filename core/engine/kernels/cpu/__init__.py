"""The CPU kernel set: Numba over portable LLVM vectors, run on torch's threads."""

from engine.kernels.cpu.attend import attention
from engine.kernels.cpu.dense import grouped_linear, linear
from engine.kernels.cpu.integers import int_grouped_linear, int_linear
from engine.kernels.cpu.rope import rope_and_cache
from engine.kernels.cpu.routing import mix_experts, route
from engine.kernels.cpu.rowwise import add_rms_norm, gated_activation, rms_norm
from engine.kernels.cpu.sampling import cutoffs, draw
from engine.kernels.cpu.storage import store_weight

__all__ = [
    "add_rms_norm",
    "attention",
    "cutoffs",
    "draw",
    "gated_activation",
    "grouped_linear",
    "int_grouped_linear",
    "int_linear",
    "linear",
    "mix_experts",
    "rms_norm",
    "rope_and_cache",
    "route",
    "store_weight",
]
