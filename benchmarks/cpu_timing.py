"""What the benchmarks of the CPU kernels share: sizes, timing and the command line."""

import argparse
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from transformers import AutoConfig

from engine.bench.shapes import SHAPES
from engine.kernels import TokenLayout
from engine.kernels.layout import cut_tiles

UNCACHED_BYTES = 200 << 20
Calls: TypeAlias = Sequence[Callable[[], object]]


class Model(NamedTuple):
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    experts: int  # each as wide as `mlp`
    top_k: int

    @classmethod
    def named(cls, name: str) -> "Model":
        config = AutoConfig.for_model(**SHAPES[name])
        hidden, heads = config.hidden_size, config.num_attention_heads
        return cls(
            hidden,
            getattr(config, "moe_intermediate_size", config.intermediate_size),
            heads,
            config.num_key_value_heads,
            getattr(config, "head_dim", None) or hidden // heads,
            config.vocab_size,
            getattr(config, "num_local_experts", 0),
            getattr(config, "num_experts_per_tok", 0),
        )

    @property
    def qkv(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_size

    @property
    def linears(self) -> list[tuple[int, int]]:
        attention = [(self.qkv, self.hidden), (self.hidden, self.heads * self.head_size)]
        return [*attention, (2 * self.mlp, self.hidden), (self.hidden, self.mlp)]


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
