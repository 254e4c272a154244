"""Times the GPU kernels of GGUF's types at the shapes of a published model.

    python benchmarks/gpu_gguf.py [--model NAME] [SECTION ...]

Every figure is the median over replays of a CUDA graph whose calls rotate through more weights than the L2
cache holds.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from gpu_timing import report_experts, run_sections, time_linears
from sizes import Model
from torch import Tensor

from engine.kernels import Routing, Tensors
from engine_gguf.block_types import BLOCK_TYPES, BlockType
from engine_gguf.dummy import set_scales

_DISTINCT_ROWS = 256


@cache
def random_rows(block_type: BlockType, columns: int) -> Tensors:
    shape = _DISTINCT_ROWS, columns // block_type.columns * block_type.stored_bytes
    noise = torch.randint(256, shape, dtype=torch.uint8, device="cuda")
    return block_type.repack(set_scales(block_type, noise, 1 / 64))


def random_weight(block_type: BlockType, shape: tuple[int, ...]) -> tuple[Any, Tensors]:
    rows = torch.randint(_DISTINCT_ROWS, shape[:-1], device="cuda")
    tensors = {name: tensor[rows] for name, tensor in random_rows(block_type, shape[-1]).items()}
    return block_type.layout(*shape[-2:]), tensors


def bits_of(block_type: BlockType) -> float:
    return 8 * block_type.repacked_bytes / block_type.columns


def time_layer(model: Model, block_type: BlockType, tokens: int, dtype: torch.dtype = torch.float16) -> float:
    def make(shape: tuple[int, ...]) -> Callable[[Tensor], Tensor]:
        weight, kernel = random_weight(block_type, shape), block_type.module("gpu").linear
        return lambda x: kernel(x, *weight, False)

    return time_linears(model, tokens, dtype, make)


def report_types(model: Model, package: str) -> None:
    batches = 1, 8, 64, 2048
    types = [block_type for block_type in BLOCK_TYPES.values() if block_type.package == package]
    # Many tokens come last, because they leave the card's clock lower for a while.
    columns = [[time_layer(model, block_type, tokens) for block_type in types] for tokens in batches]
    print("us a layer, float16\ntype     bits", *(f"{tokens:7}" for tokens in batches))
    for block_type, *times in zip(types, *columns, strict=True):
        print(f"{block_type.name:8}{bits_of(block_type):5.2f}", *(f"{time:7.1f}" for time in times))


def scaled(model: Model) -> None:
    report_types(model, "scaled")


def grids(model: Model) -> None:
    report_types(model, "grids")


def linear(model: Model) -> None:
    print("Q4_K, us a layer\ntokens  float16 bfloat16")
    for tokens in 1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096:
        times = (time_layer(model, BLOCK_TYPES["Q4_K"], tokens, t) for t in (torch.float16, torch.bfloat16))
        print(f"{tokens:6}", *(f"{time:8.1f}" for time in times))


def experts(model: Model) -> None:
    block_type = BLOCK_TYPES["Q4_K"]

    def make(shape: tuple[int, ...]) -> Callable[[Tensor, Routing], Tensor]:
        weight, kernel = random_weight(block_type, shape), block_type.module("gpu").grouped_linear
        return lambda x, routing: kernel(x, *weight, None, routing, False)

    report_experts(model, bits_of(block_type), make)


if __name__ == "__main__":
    run_sections("Time the GPU kernels of GGUF's types.", scaled, grids, linear, experts)
