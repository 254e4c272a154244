"""What the GPU benchmarks share: the command line, and timing by replaying a CUDA graph."""

import argparse
import statistics
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import pairwise

import torch
from sizes import Model
from torch import Tensor

from engine.bench.shapes import SHAPES
from engine.kernels import Routing, TokenLayout, load_kernels

# An H100's.
BYTES_PER_US, FLOPS_PER_US = 3.1e6, 8e8
# Of each packed weight, so that together they exceed the L2 cache.
_COPIES = 6


def run_sections(description: str, *functions: Callable[[Model], None]) -> None:
    """Those that the command line names, or else all."""
    sections = {function.__name__: function for function in functions}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)}; by default all")
    parser.add_argument("--model", choices=SHAPES, default="llama-3-8b")
    options = parser.parse_args()
    print(torch.cuda.get_device_name())
    for name in options.sections or sections:
        print(f"\n{name}")
        sections[name](Model.named(options.model))


def microseconds(calls: Sequence[Callable[[], object]], replays: int = 9) -> float:
    """The time of one of these calls."""
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(capture_stream()):
        torch.cuda.synchronize()
        graph.capture_begin()
        for call in calls:
            call()
        graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    milliseconds: list[float] = [start.elapsed_time(end) for start, end in pairwise(events)]
    return statistics.median(milliseconds) * 1000 / len(calls)


def time_linears(
    model: Model,
    tokens: int,
    dtype: torch.dtype,
    make: Callable[[tuple[int, ...]], Callable[[Tensor], Tensor]],
) -> float:
    """The linears of one layer, one after the other. `make` gives one with new weights of a shape."""
    shapes = [model.shapes[name] for name in ("qkv", "o", "gate_up", "down") if len(model.shapes[name]) == 2]
    calls = [partial(make(shape), randn(tokens, shape[1], dtype=dtype)) for shape in _COPIES * shapes]
    return len(shapes) * microseconds(calls)


def report_experts(
    model: Model, bits: float, make: Callable[[tuple[int, ...]], Callable[[Tensor, Routing], Tensor]]
) -> None:
    """The floor is an H100's, for the experts in use and weights of so many `bits`."""
    for name in ("gate_up", "down") if model.experts else ():
        _, outputs, inputs = shape = model.shapes[name]
        copies = [make(shape) for _ in range(2 * _COPIES)]
        for tokens in 1, 8, 64, 512, 2048:
            routing, pairs = route_at_random(model, tokens), tokens * model.top_k
            x = randn(tokens if name == "gate_up" else pairs, inputs, dtype=torch.float16)
            ours = microseconds([partial(copy, x, routing) for copy in copies], 3)
            used = len(routing.experts.unique())
            floor = outputs * inputs * max(used * bits / 8 / BYTES_PER_US, 2 * pairs / FLOPS_PER_US)
            print(f"{name:8}{tokens:5} tokens {ours:7.1f} us   floor {floor:7.1f}")


def route_at_random(model: Model, tokens: int) -> Routing:
    step = TokenLayout(*[torch.zeros(tokens, dtype=torch.int32, device="cuda")] * 5)
    return load_kernels("triton").route(randn(tokens, model.experts), model.top_k, True, step)


@cache
def capture_stream() -> torch.cuda.Stream:
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        # cuBLAS allocates a workspace on a stream's first call.
        randn(64, 64) @ randn(64, 64)
    return stream


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")
