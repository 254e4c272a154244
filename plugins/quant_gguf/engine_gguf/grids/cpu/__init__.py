"""GGUF's grid types on a CPU."""

from engine_gguf.grids.cpu.matmul import grouped_linear, linear, lookup

__all__ = ["grouped_linear", "linear", "lookup"]
