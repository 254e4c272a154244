"""Times the GPU kernels of bitsandbytes' 4-bit types at the shapes of a published model.

    python benchmarks/gpu_bitsandbytes.py [--model NAME] [SECTION ...]

Every figure is the median over replays of a CUDA graph whose calls rotate through more weights than the L2
cache holds. If bitsandbytes is installed, its own kernels are timed too.
"""

import importlib.util
from collections.abc import Callable

import torch
from gpu_timing import randn, report_experts, run_sections, time_linears
from sizes import Model
from torch import Tensor

from engine.kernels import Routing, Tensors
from engine_bitsandbytes import gpu
from engine_bitsandbytes.layout import Layout

_BLOCK_SIZE = 64


def random_weight(shape: tuple[int, ...]) -> tuple[Layout, Tensors]:
    *stack, rows, columns = shape
    codes = torch.randint(256, (*stack, rows, columns // 2), dtype=torch.uint8, device="cuda")
    scales = randn(*stack, rows, columns // _BLOCK_SIZE, dtype=torch.float32) / 64
    return Layout("nf4", rows, columns, _BLOCK_SIZE), {"codes": codes.view(torch.int32), "scales": scales}


def ours(shape: tuple[int, ...]) -> Callable[[Tensor], Tensor]:
    layout, tensors = random_weight(shape)
    return lambda x: gpu.linear(x, layout, tensors, False)


def theirs(shape: tuple[int, ...]) -> Callable[[Tensor], Tensor]:
    package = importlib.import_module("bitsandbytes")
    codes, state = package.functional.quantize_4bit(randn(*shape), blocksize=_BLOCK_SIZE, quant_type="nf4")
    return lambda x: package.matmul_4bit(x, codes.t(), state)


def linear(model: Model) -> None:
    print("NF4 in bfloat16, us a layer\ntokens     ours  | bitsandbytes")
    for tokens in 1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048:
        has_peer = importlib.util.find_spec("bitsandbytes") and tokens in (1, 8, 64, 2048)
        peer = f"{time_linears(model, tokens, torch.bfloat16, theirs):.1f}" if has_peer else ""
        print(f"{tokens:6} {time_linears(model, tokens, torch.bfloat16, ours):8.1f}  | {peer:>12}")


def experts(model: Model) -> None:
    def make(shape: tuple[int, ...]) -> Callable[[Tensor, Routing], Tensor]:
        layout, tensors = random_weight(shape)
        return lambda x, routing: gpu.grouped_linear(x, layout, tensors, None, routing, False)

    report_experts(model, 4.5, make)


if __name__ == "__main__":
    run_sections("Time the GPU kernels of bitsandbytes' 4-bit types.", linear, experts)
