"""Importing this does what Numba would do before its first kernel, so that forks need not each do it."""

from numba.core.registry import cpu_target

cpu_target.target_context.refresh()
