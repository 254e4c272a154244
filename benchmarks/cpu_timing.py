"""What the benchmarks of the CPU kernels share: timing and the command line."""

import argparse
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import torch
from sizes import Model

from engine.bench.shapes import SHAPES
from engine.kernels import TokenLayout
from engine.kernels.layout import cut_tiles

UNCACHED_BYTES = 200 << 20
Calls: TypeAlias = Sequence[Callable[[], object]]


def best_seconds(*rivals: Calls, budget: float = 0.5) -> list[float]:
    """For each rival, the sum of its calls' best times. They take turns, so as to share any busy spell."""
    for calls in rivals:
        calls[0]()
    bests = [[math.inf] * len(calls) for calls in rivals]
    rounds, deadline = 0, time.perf_counter() + budget * len(rivals)
    while rounds < 2 or time.perf_counter() < deadline:
        for calls, best in zip(rivals, bests, strict=True):
            for index, call in enumerate(calls):
                start = time.perf_counter()
                call()
                best[index] = min(best[index], time.perf_counter() - start)
        rounds += 1
    return [sum(best) for best in bests]


def seconds_per_call(*rivals: Calls, budget: float = 0.5) -> list[float]:
    return [
        total / len(calls) for total, calls in zip(best_seconds(*rivals, budget=budget), rivals, strict=True)
    ]


def rates(size: int, operations: float, seconds: float) -> str:
    return f"{size / seconds / 1e9:.1f} GB/s, {operations / seconds / 1e9:.0f} GFLOP/s"


def report(name: str, ours: float, peers: float, note: str = "") -> None:
    print(f"{name:<42}{ours * 1e6:>12,.1f}{peers * 1e6:>14,.1f}{peers / ours:>8.2f}x  {note}", flush=True)


def make_layout(batch: int, cached: int, new: int) -> TokenLayout:
    sequences = torch.arange(batch, dtype=torch.int32)
    tiles = cut_tiles(np.full(batch, cached, np.int32), np.full(batch, new, np.int32))
    positions = torch.arange(cached, cached + new, dtype=torch.int32).repeat(batch)
    rows, lengths = sequences.repeat_interleave(new), torch.full_like(sequences, cached + new)
    return TokenLayout(positions, rows, *map(torch.from_numpy, tiles), lengths)


def run_sections(
    sections: Mapping[str, Callable[[Model, torch.dtype], None]], model: str, dtype: str, description: str
) -> None:
    """Those that the command line names, or else all."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(sections)}")
    parser.add_argument("--model", choices=SHAPES, default=model)
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default=dtype)
    options = parser.parse_args()
    if unknown := set(options.sections) - set(sections):
        parser.error(f"no such section: {', '.join(sorted(unknown))}")
    print(f"{options.model}, {options.dtype}, {torch.get_num_threads()} threads")
    print(f"{'microseconds':<42}{'engine':>12}{'peer':>14}")
    with torch.inference_mode():
        for section in options.sections or sections:
            sections[section](Model.named(options.model), getattr(torch, options.dtype))
