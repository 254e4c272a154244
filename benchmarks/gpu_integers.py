"""Times the GPU kernels of grouped integers at the shapes of a published model, beside torch's own.

    python benchmarks/gpu_integers.py [--model NAME] [SECTION ...]

Every figure is the median over replays of a CUDA graph whose calls rotate through more weights than the L2
cache holds.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from gpu_timing import randn, report_experts, run_sections, time_linears
from sizes import Model
from torch import Tensor
from torch.nn import functional

from engine.kernels import IntLayout, Routing, Tensors, load_kernels

kernels = load_kernels("triton")


class Scheme(NamedTuple):
    bits: int = 4
    group_size: int = 128
    is_reordered: bool = False
    dtype: torch.dtype = torch.float16


def random_weight(shape: tuple[int, ...], scheme: Scheme) -> tuple[IntLayout, Routing, Tensors]:
    (*stack, rows, columns), groups = shape, -(-shape[-1] // scheme.group_size)
    layout = IntLayout(
        bits=scheme.bits,
        rows=rows,
        columns=columns,
        stored_columns=columns,
        group_size=scheme.group_size,
        num_groups=groups,
        is_reordered=scheme.is_reordered,
    )
    tensors = {
        "codes": random_bytes(256, *stack, rows, columns * scheme.bits // 8).view(torch.int16),
        "scales": randn(*stack, rows, groups, dtype=scheme.dtype) / 64 / 2**scheme.bits,
        "zeros": random_bytes(2**scheme.bits, *stack, rows, groups),
    }
    if scheme.is_reordered:
        tensors["order"] = torch.rand(*stack, columns, device="cuda").argsort().int()
    return layout, tensors


def random_bytes(limit: int, *shape: int) -> Tensor:
    return torch.randint(limit, shape, dtype=torch.uint8, device="cuda")


def time_ours(model: Model, tokens: int, scheme: Scheme) -> float:
    def make(shape: tuple[int, ...]) -> Callable[[Tensor], Tensor]:
        layout, tensors = random_weight(shape, scheme)
        return lambda x: kernels.int_linear(x, layout, tensors, False)

    return time_linears(model, tokens, scheme.dtype, make)


def cublas(shape: tuple[int, ...]) -> Callable[[Tensor], Tensor]:
    return partial(functional.linear, weight=randn(*shape) / 64)


def torch_int4(shape: tuple[int, ...]) -> Callable[[Tensor], Tensor]:
    rows, columns = shape
    codes = torch._convert_weight_to_int4pack(random_bytes(256, rows, columns // 2), 8)
    scales_and_zeros = randn(columns // 128, rows, 2)
    return lambda x: torch._weight_int4pack_mm(x, codes, 128, scales_and_zeros)


def linear(model: Model) -> None:
    print("4 bits in groups of 128, us a layer\ntokens  float16 bfloat16  | torch int4   cuBLAS (bfloat16)")
    for tokens in 1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048:
        half, bfloat = (time_ours(model, tokens, Scheme(dtype=t)) for t in (torch.float16, torch.bfloat16))
        peer = f"{time_linears(model, tokens, torch.bfloat16, torch_int4):.1f}" if tokens <= 64 else ""
        dense = time_linears(model, tokens, torch.bfloat16, cublas)
        print(f"{tokens:6} {half:8.1f} {bfloat:8.1f}  | {peer:>10} {dense:8.1f}")


def schemes(model: Model) -> None:
    others = {f"{bits} bits": Scheme(bits=bits) for bits in (2, 3, 8)}
    others |= {"groups of 32": Scheme(group_size=32), "act-order": Scheme(is_reordered=True)}
    for name, scheme in others.items():
        times = (f"{time_ours(model, tokens, scheme):7.1f} us at {tokens}" for tokens in (1, 8, 64, 2048))
        print(f"{name:13}", *times)


def experts(model: Model) -> None:
    def make(shape: tuple[int, ...]) -> Callable[[Tensor, Routing], Tensor]:
        layout, tensors = random_weight(shape, Scheme())
        return lambda x, routing: kernels.int_grouped_linear(x, layout, tensors, None, routing, False)

    report_experts(model, 4, make)


if __name__ == "__main__":
    run_sections("Time the GPU kernels of grouped integers.", linear, schemes, experts)
