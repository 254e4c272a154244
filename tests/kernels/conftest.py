import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest
import torch

from engine.kernels import PagedCache, load_kernels
from tests.kernels.batches import copy_to
from tests.support.interpreter import start_interpreter


@contextmanager
def _poisoned_allocations():
    """In this mode torch fills new tensors with NaN, or with the largest integer."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def _copy_argument(device, value):
    if isinstance(value, dict):
        return {name: copy_to(device, tensor) for name, tensor in value.items()}
    return copy_to(device, value)


def _run(device, operation, *args):
    """The result of an operation, and the caches among its arguments as it left them."""
    args = [_copy_argument(device, arg) for arg in args]
    with _poisoned_allocations():
        result = (getattr(load_kernels("triton"), operation) if isinstance(operation, str) else operation)(
            *args
        )
    result = tuple(part.cpu() for part in result) if isinstance(result, tuple) else copy_to("cpu", result)
    return result, [copy_to("cpu", arg) for arg in args if isinstance(arg, PagedCache)]


class TritonKernels:
    """The Triton kernel set, seen as one that takes and gives CPU tensors."""

    def __init__(self, run, dtype):
        self._run, self.dtype = run, dtype

    def __getattr__(self, name):
        return partial(self.call, name)

    def call(self, operation, *args):
        """Runs one of the set's operations by name, or a function that launches kernels."""
        result, caches = self._run(operation, *args)
        for cache, after in zip([a for a in args if isinstance(a, PagedCache)], caches, strict=True):
            cache.keys.copy_(after.keys)
            cache.values.copy_(after.values)
        return result


@pytest.fixture(scope="session")
def interpret():
    """Triton chooses between compiling and interpreting when it is imported, so this takes a process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start_interpreter) as pool:
        yield lambda *args: pool.submit(_run, "cpu", *args).result()


def _triton_kernels(request):
    pytest.importorskip("triton")
    place, dtype = request.param.split("-")
    if place == "interpreter" and torch.cuda.is_available():
        pytest.skip("the kernels run on the card instead")
    run = partial(_run, "cuda") if place == "cuda" else request.getfixturevalue("interpret")
    return TritonKernels(run, getattr(torch, dtype))


def _on_card(*dtypes):
    return [pytest.param(f"cuda-{dtype}", marks=pytest.mark.gpu) for dtype in dtypes]


# The interpreter cannot compute in bfloat16.
@pytest.fixture(
    params=["interpreter-float32", "interpreter-float16", *_on_card("float32", "float16", "bfloat16")]
)
def triton_kernels(request):
    return _triton_kernels(request)


@pytest.fixture(params=["interpreter-float16", *_on_card("float16", "bfloat16")])
def triton_16_bit(request):
    return _triton_kernels(request)


@pytest.fixture(params=_on_card("float32", "float16", "bfloat16"))
def triton_on_card(request):
    return _triton_kernels(request)


@pytest.fixture(params=["interpreter-float32", *_on_card("float32")])
def triton_sampler(request):
    return _triton_kernels(request)
