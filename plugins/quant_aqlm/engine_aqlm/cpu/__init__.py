"""AQLM on a CPU, with the signatures of `engine_aqlm.reference`."""

from engine_aqlm.cpu.matmul import grouped_linear, linear

__all__ = ["grouped_linear", "linear"]
