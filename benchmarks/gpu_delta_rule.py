"""Times a Gated DeltaNet layer, between its projections, at the sizes of Qwen3.5.

    python benchmarks/gpu_delta_rule.py [--value-heads N ...]

Every figure is the median over replays of a CUDA graph whose calls rotate through more states than the L2
cache holds. The floor is the time that an H100 takes to read inputs and states, and to write the results.
"""

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from gpu_timing import BYTES_PER_US, microseconds, randn
from torch import Tensor

from engine.kernels import DeltaRule, StateCache, TokenLayout, load_kernels
from engine.kernels.layout import cut_tiles

KEY_HEADS, HEAD_SIZE, TAPS = 16, 128, 4
STEPS = {
    "1 x 1": [1],
    "8 x 1": [1] * 8,
    "64 x 1": [1] * 64,
    "1 x 128": [128],
    "1 x 2048": [2048],
    "8 x 256": [256] * 8,
    "1 x 8192": [8192],
    "63 x 1 + 1985": [1] * 63 + [1985],
}
_LEAST_STATES = 48


def make_layers(heads: int, lengths: list[int]) -> tuple[list[Callable[[], Tensor]], float]:
    """Calls with states of their own, and the floor of one."""
    counts, channels = np.array(lengths, np.int32), (2 * KEY_HEADS + heads) * HEAD_SIZE
    qkvz, ba = randn(sum(lengths), channels + heads * HEAD_SIZE), randn(sum(lengths), 2 * heads)
    floats, ints = (
        partial(randn, dtype=torch.float32),
        partial(torch.tensor, dtype=torch.int32, device="cuda"),
    )
    slots = np.arange(len(counts))
    runs, rows = (
        ints(np.stack([counts.cumsum() - counts, counts, slots, slots], 1)),
        ints(slots.repeat(counts)),
    )
    layout = TokenLayout(rows, rows, *map(ints, cut_tiles(0 * counts, counts)), ints(counts))
    calls: list[Callable[[], Tensor]] = []
    for _ in range(max(_LEAST_STATES // len(lengths), 3) if len(qkvz) <= 128 else 3):
        rule = DeltaRule(
            floats(channels, TAPS) / 2, floats(heads) - 2, floats(heads), floats(HEAD_SIZE), 1e-6
        )
        states = floats(len(runs), TAPS - 1, channels), floats(len(runs), heads, HEAD_SIZE, HEAD_SIZE)
        calls.append(
            partial(load_kernels("triton").delta_rule, qkvz, ba, rule, StateCache(states, runs), layout)
        )
    moved = 2 * sum(state.nbytes for state in states) + qkvz.nbytes + calls[0]().nbytes
    return calls, moved / BYTES_PER_US


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the GPU kernels of the gated delta rule.")
    parser.add_argument("--value-heads", type=int, nargs="+", default=[32, 48])
    all_heads = parser.parse_args().value_heads
    print(torch.cuda.get_device_name())
    for heads in all_heads:
        print(f"\n{heads} value heads, bfloat16; sequences x tokens")
        for name, lengths in STEPS.items():
            calls, floor = make_layers(heads, lengths)
            print(f"{name:14}{microseconds(calls):8.1f} us   floor {floor:6.1f}", flush=True)


if __name__ == "__main__":
    main()
