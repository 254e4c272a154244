"""Spares Numba most of its compile time.

It optimizes every function together with all that it calls, and makes machine code of them, so a kernel's
inner loops would be compiled again at each level of calls. Only the kernel's own copy ever runs.
"""

from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _Fragment(JITCodeLibrary):  # type: ignore[misc]
    def _optimize_final_module(self) -> None:
        """Callers link a copy. The original keeps only its global variables, which Numba goes on to set."""
        self._shared_module = self._final_module.clone()
        for module, linkage in (
            (self._shared_module, "linkonce_odr"),
            (self._final_module, "available_externally"),
        ):
            for function in module.functions:
                if not function.is_declaration:
                    function.linkage = linkage


class FragmentCompiler(Compiler):  # type: ignore[misc]
    """A pipeline for functions that only compiled code calls."""

    def __init__(self, typing: Any, target: Any, library: Any, *arguments: Any) -> None:
        super().__init__(typing, target, _Fragment(target.codegen(), "fragment"), *arguments)
