"""Times what adapters add to the four linears of a layer, at the shapes of a published model.

    python benchmarks/gpu_lora.py [--model NAME] [SECTION ...]

The base products run too, since the adapters' kernels overlap them.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from gpu_timing import microseconds, randn, route_at_random, run_sections, time_linears
from sizes import Model
from torch import Tensor

from engine.kernels import load_kernels
from engine_lora.assignment import Assignment
from engine_lora.kernels import gpu as lora
from engine_lora.kernels.operands import DOWN, FIELDS, RANK, UP, Bank, Rows

SLOTS = 8


def random_bank(inputs: int, widths: tuple[int, ...], rank: int, max_rank: int, experts: int = 1) -> Bank:
    table, end = torch.full((experts * len(widths), FIELDS), -1), 0
    for entry, width in zip(table, experts * widths, strict=True):
        entry[RANK], entry[DOWN], entry[UP] = rank, end, end + rank * inputs
        end += rank * (inputs + width)
    return Bank(randn(SLOTS, end) / 64, table.repeat(SLOTS, 1, 1).cuda(), 0, inputs, widths, max_rank)


def widths_of(model: Model, outputs: int) -> tuple[int, ...]:
    kv = model.kv_heads * model.head_size
    fused = {model.qkv: (model.qkv - 2 * kv, kv, kv), 2 * model.mlp: (model.mlp, model.mlp)}
    return fused.get(outputs, (outputs,))


def assign(tokens: int) -> Rows:
    """Adapters take turns: by row while decoding, and by the 256 rows in prefill."""
    slots = np.arange(tokens, dtype=np.int32) // (1 if tokens <= 256 else 256) % SLOTS
    return Assignment(tokens, SLOTS, torch.device("cuda")).fill(slots, lora.tile_rows(tokens))


def adapted(base: Callable[[Tensor], Tensor], bank: Bank, rows: Rows, x: Tensor) -> Tensor:
    return lora.adapt(partial(base, x), x, bank, rows)


def time_layer(model: Model, tokens: int, rank: int, max_rank: int) -> float:
    rows = assign(tokens)

    def make(shape: tuple[int, ...]) -> Callable[[Tensor], Tensor]:
        base = partial(load_kernels("triton").linear, weight=randn(*shape) / 64, exact=False)
        bank = random_bank(shape[1], widths_of(model, shape[0]), max(rank, 1), max_rank)
        return partial(adapted, base, bank, rows) if rank else base

    return time_linears(model, tokens, torch.bfloat16, make)


def ranks(model: Model) -> None:
    cases = (16, 16), (16, 256), (64, 256), (256, 256)
    print("us a layer\ntokens    base  | added by rank/max_lora_rank", *(f"{a}/{b}" for a, b in cases))
    for tokens in 1, 8, 64, 256, 512, 2048:
        base = time_layer(model, tokens, 0, 1)
        print(f"{tokens:6} {base:7.1f}  |", *(f"{time_layer(model, tokens, *c) - base:7.1f}" for c in cases))


def time_experts(model: Model, tokens: int) -> float:
    """Without the base products."""
    rows, calls = Rows(assign(tokens).slots, routing=route_at_random(model, tokens)), []
    for inputs, widths in 2 * [(model.hidden, (model.mlp, model.mlp)), (model.mlp, (model.hidden,))]:
        x, out = (
            randn(tokens if len(widths) == 2 else rows.num_rows, inputs),
            randn(rows.num_rows, sum(widths)),
        )
        calls.append(
            partial(lora.adapt, out.detach, x, random_bank(inputs, widths, 16, 16, model.experts), rows)
        )
    return 2 * microseconds(calls)


def experts(model: Model) -> None:
    for tokens in (1, 8, 64, 512, 2048) if model.experts else ():
        print(f"{tokens:5} tokens {time_experts(model, tokens):7.1f} us a layer")


if __name__ == "__main__":
    run_sections("Time the GPU kernels of adapters.", ranks, experts)
