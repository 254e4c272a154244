"""Times the GPU kernels of FP8 weights at the shapes of a published model, beside cuBLAS on dense ones.

    python benchmarks/gpu_fp8.py [--model NAME] [SECTION ...]

Every figure is the median over replays of a CUDA graph whose calls rotate through more weights than the L2
cache holds.
"""

from collections.abc import Callable
from functools import partial

import torch
from gpu_integers import cublas, random_bytes
from gpu_timing import report_experts, run_sections, time_linears
from sizes import Model
from torch import Tensor

from engine.kernels import Routing, Tensors
from engine.kernels.fp8 import TILE_ROWS, Fp8Layout
from engine.kernels.gpu import fp8


def random_weight(shape: tuple[int, ...], in_blocks: bool) -> tuple[Fp8Layout, Tensors]:
    *stack, rows, columns = shape
    group_rows, group_columns = (TILE_ROWS, 128) if in_blocks else (1, columns)
    layout = Fp8Layout(rows=rows, columns=columns, group_rows=group_rows, group_columns=group_columns)
    scales = torch.rand(*stack, *layout.scales_shape, device="cuda") / 8192
    return layout, {"codes": random_bytes(256, *shape).view(torch.int16), "scales": scales}


def ours(in_blocks: bool, shape: tuple[int, ...]) -> Callable[[Tensor], Tensor]:
    layout, tensors = random_weight(shape, in_blocks)
    return lambda x: fp8.linear(x, layout, tensors, False)


def linear(model: Model) -> None:
    print("us a layer, in bfloat16\ntokens  channels    blocks     dense")
    for tokens in 1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048:
        makers = partial(ours, False), partial(ours, True), cublas
        print(
            f"{tokens:6}", *(f"{time_linears(model, tokens, torch.bfloat16, make):9.1f}" for make in makers)
        )


def experts(model: Model) -> None:
    def make(shape: tuple[int, ...]) -> Callable[[Tensor, Routing], Tensor]:
        layout, tensors = random_weight(shape, in_blocks=True)
        return lambda x, routing: fp8.grouped_linear(x, layout, tensors, None, routing, False)

    report_experts(model, 8, make)


if __name__ == "__main__":
    run_sections("Time the GPU kernels of FP8 weights.", linear, experts)
