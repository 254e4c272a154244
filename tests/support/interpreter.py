import dataclasses
import os
import warnings
from types import SimpleNamespace


def start_interpreter():
    """Gives this process over to Triton's interpreter. Call it before Triton is imported."""
    os.environ["TRITON_INTERPRET"] = "1"
    # NumPy warns about the infinities that kernels compute on purpose.
    warnings.simplefilter("ignore", RuntimeWarning)
    from triton.language import tensor
    from triton.runtime import interpreter

    # Outside debug mode, the overflow check is computed and its verdict dropped.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # Triton patches its language for each call of a jit function, which takes as long as the kernels do.
    patch_language, patched_for = interpreter._patch_lang, set()

    def patch_for_good(function):
        if function.__module__ not in patched_for:
            patched_for.add(function.__module__)
            patch_language(function)
            # Triton 3.6 calls `int` on an array of one element, which NumPy refuses since 2.4.
            tensor.__index__ = lambda scalar: int(scalar.handle.data.item())
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_for_good
