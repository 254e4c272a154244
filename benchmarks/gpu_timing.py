"""What the GPU benchmarks share: the command line, and timing by replaying a CUDA graph."""

import argparse
import statistics
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise

import torch
from sizes import Model
from torch import Tensor

from engine.bench.shapes import SHAPES

# An H100's.
BYTES_PER_US, FLOPS_PER_US = 3.1e6, 8e8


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


@cache
def capture_stream() -> torch.cuda.Stream:
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        # cuBLAS allocates a workspace on a stream's first call.
        randn(64, 64) @ randn(64, 64)
    return stream


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")
