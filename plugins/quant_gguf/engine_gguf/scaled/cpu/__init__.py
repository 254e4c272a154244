"""GGUF's scaled types on a CPU."""

from engine_gguf.scaled.cpu.matmul import grouped_linear, linear, lookup

__all__ = ["grouped_linear", "linear", "lookup"]
