"""Captures forwards as CUDA graphs that share their memory."""

import functools
import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

_capturing = threading.RLock()


class CudaCapturer:
    """Capture the largest forward first: the others then fit into the memory that it took."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._output: Tensor | None = None

    def __call__(self, forward: Callable[[], Tensor]) -> "CudaGraph":
        graph = torch.cuda.CUDAGraph()
        with apart_from_captures(), torch.cuda.stream(_side_stream(self._device)):
            torch.cuda.synchronize(self._device)
            # An eager run first, so that compiling and cuBLAS's set-up stay out of the graph.
            hidden = forward()
            if self._output is None:
                self._output = torch.empty_like(hidden)
            output = self._output[: len(hidden)]
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                output.copy_(forward())
            except BaseException:
                # A capture that broke off may refuse to end, which would hide the cause.
                with suppress(RuntimeError):
                    graph.capture_end()
                raise
            graph.capture_end()
            torch.cuda.synchronize(self._device)
        return CudaGraph(graph, output)


class CudaGraph:
    def __init__(self, graph: torch.cuda.CUDAGraph, output: Tensor) -> None:
        self._graph, self.output = graph, output

    def replay(self) -> None:
        self._graph.replay()


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    # One for all engines, because cuBLAS keeps a workspace for every stream that it has ever run on.
    return torch.cuda.Stream(device)


@contextmanager
def apart_from_captures() -> Iterator[None]:
    """Waiting for a whole device, on any thread, invalidates a capture on it, whatever the capture's mode."""
    with _capturing:
        # A collection could close another engine in the middle of this.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_collecting:
                gc.enable()
