"""CUDA graphs of the forward, one for each of a fixed set of shapes."""

import functools
import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from engine.kernels.layout import SHORT_RUN_TOKENS
from engine.plugin import Plan
from engine.runtime.messages import Step
from engine.runtime.staging import Shape

# Past these sizes a step takes longer on the device than launching its kernels takes on the host.
_MAX_DECODE_TOKENS = 1024
_MAX_PREFILL_TOKENS = 512
# Attention splits a long context according to the number of tiles, which a graph's padding hides.
_MAX_PREFILL_CONTEXT = 16384
_capturing = threading.Lock()


def graph_shapes(plan: Plan) -> list[Shape]:
    """Smallest first. Shapes without long tiles serve decoding, which then launches one kernel less."""
    decode_sizes = _sizes(1, min(plan.max_num_seqs, _MAX_DECODE_TOKENS))
    prefill_sizes = _sizes(2 * SHORT_RUN_TOKENS, min(plan.max_num_batched_tokens, _MAX_PREFILL_TOKENS))
    return sorted({*(Shape(size, size, 0) for size in decode_sizes), *map(Shape.largest, prefill_sizes)})


def _sizes(size: int, limit: int) -> Iterator[int]:
    while size < limit:
        yield size
        size += min(size, 16 if size < 64 else 32 if size < 256 else 64)
    yield limit


class Graphs:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: dict[Shape, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._shapes: list[Shape] = []
        self._output: Tensor | None = None

    def capture(self, shape: Shape, forward: Callable[[], Tensor]) -> None:
        """Capture the largest shape first: the others then fit into the memory that it took."""
        graph = torch.cuda.CUDAGraph()
        with _capture_stream(self._device):
            # An eager run first, so that compiling and cuBLAS's set-up stay out of the graph.
            hidden = forward()
            if self._output is None:
                self._output = torch.empty_like(hidden)
            output = self._output[: shape.num_tokens]
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                output.copy_(forward())
            finally:
                graph.capture_end()
        self._graphs[shape] = graph, output
        self._shapes = sorted(self._graphs)

    def shape_for(self, step: Step) -> Shape | None:
        num_tokens, has_long_run = len(step.token_ids), step.lengths.max() > SHORT_RUN_TOKENS
        if has_long_run and step.first_positions.max() > _MAX_PREFILL_CONTEXT:
            return None
        for shape in self._shapes:
            if shape.num_tokens >= num_tokens and (shape.num_long_tiles or not has_long_run):
                return shape
        return None

    def replay(self, shape: Shape) -> Tensor:
        graph, output = self._graphs[shape]
        graph.replay()
        return output


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    # One for all engines, because cuBLAS keeps a workspace for every stream that it has ever run on.
    return torch.cuda.Stream(device)


@contextmanager
def _capture_stream(device: torch.device) -> Iterator[None]:
    with _capturing, torch.cuda.stream(_side_stream(device)):
        # Collecting another engine's graph in the middle of a capture would invalidate it.
        was_collecting = gc.isenabled()
        gc.disable()
        torch.cuda.synchronize(device)
        try:
            yield
        finally:
            if was_collecting:
                gc.enable()
        torch.cuda.synchronize(device)
