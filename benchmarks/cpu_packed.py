"""Times the CPU kernels for packed weights: `python benchmarks/cpu_packed.py [--model NAME] [SECTION ...]`.

Each figure is for the linears of one layer, and the best of several runs. Enough layers are cycled through
that they come from memory. `--dtype` is that of scales, codebooks and dense weights.
"""

import importlib.util
import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from cpu_timing import UNCACHED_BYTES, Calls, best_seconds, make_layout, report, run_sections
from sizes import Model
from torch import Tensor

import engine_aqlm.cpu
from engine.kernels import IntLayout, Tensors, cpu
from engine.kernels.cpu.recording import Recording
from engine.kernels.integers import WORD_BITS, pad_columns
from engine_aqlm.layout import Layout, Scheme

PIECES = 8  # timed apart, since a short run is less often disturbed
INTEGERS = [(4, 128), (4, 64), (4, 32), (2, 64), (3, 128), (8, 128)]  # bits, group size
SCHEMES = [(1, 16, 8), (1, 16, 16), (2, 8, 8), (1, 8, 8), (8, 8, 32)]  # codebooks, bits, group size
Layer: TypeAlias = list[tuple[Any, Tensors]]  # of layouts with their tensors


class Rival(NamedTuple):
    calls: Calls
    layers: int


def seconds_per_layer(*rivals: Rival) -> list[float]:
    totals = best_seconds(*(rival.calls for rival in rivals), budget=1)
    return [total / rival.layers for total, rival in zip(totals, rivals, strict=True)]


def random_bytes(dtype: torch.dtype, *shape: int) -> Tensor:
    data = np.random.default_rng(0).bytes(math.prod(shape) * dtype.itemsize)
    return torch.frombuffer(bytearray(data), dtype=dtype).view(shape)


def make_integers(
    rows: int, columns: int, bits: int, group_size: int, dtype: torch.dtype, *stack: int
) -> tuple[IntLayout, Tensors]:
    stored = pad_columns(columns, bits)
    by_group = *stack, rows, -(-stored // group_size)
    layout = IntLayout(
        bits=bits,
        rows=rows,
        columns=columns,
        stored_columns=stored,
        group_size=group_size,
        num_groups=by_group[-1],
        is_reordered=False,
    )
    codes = random_bytes(torch.int16, *stack, rows, stored * bits // WORD_BITS)
    zeros = torch.full(by_group, 2 ** (bits - 1), dtype=torch.uint8)
    return layout, {"codes": codes, "scales": torch.full(by_group, 0.01, dtype=dtype), "zeros": zeros}


def make_aqlm(parts: list[int], columns: int, scheme: Scheme, dtype: torch.dtype) -> tuple[Layout, Tensors]:
    layout = Layout(scheme, tuple(np.cumsum(parts).tolist()), columns)
    code_dtype = torch.uint8 if scheme.code_bits <= 8 else torch.int16
    books = len(parts), scheme.num_codebooks, 2**scheme.code_bits, scheme.group_size
    return layout, {
        "codes": random_bytes(code_dtype, layout.rows, layout.num_groups, scheme.num_codebooks),
        "codebooks": torch.randn(books).to(dtype),
        "scales": torch.ones(layout.rows),
    }


def count_bytes(layer: Layer) -> int:
    return sum(tensor.nbytes for _, tensors in layer for tensor in tensors.values())


def stored_copies(layer: Layer) -> list[Layer]:
    return [
        [
            (layout, {name: cpu.store_weight(each) for name, each in tensors.items()})
            for layout, tensors in layer
        ]
        for _ in range(-(-UNCACHED_BYTES // count_bytes(layer)))
    ]


def as_in_a_step(calls: Calls, tokens: int) -> Calls:
    """The engine replays a step of one token from a recording."""

    def run(piece: Calls) -> Any:
        return [call() for call in piece]

    size = -(-len(calls) // PIECES)
    pieces = (calls[start : start + size] for start in range(0, len(calls), size))
    return calls if tokens > 1 else [Recording(partial(run, piece)).replay for piece in pieces]


def run_layers(linear: Callable[..., Tensor], layers: list[Layer], tokens: int, exact: bool = False) -> Rival:
    """Many tokens do not wait on memory, and so get fewer layers."""
    inputs, layers = cache(partial(torch.randn, tokens)), layers[: -(-len(layers) * 16 // max(tokens, 16))]
    calls = [partial(linear, inputs(each[0].columns), *each, exact) for layer in layers for each in layer]
    return Rival(as_in_a_step(calls, tokens), len(layers))


def compare_with_reading(name: str, linear: Callable[..., Tensor], layers: list[Layer]) -> None:
    """One token, beside the faster of two plain reads of as many bytes."""
    pieces = cpu.store_weight(torch.ones(UNCACHED_BYTES // 4096, 1024)).chunk(PIECES)
    reads = [piece.sum for piece in pieces], [partial(cpu.linear, piece[:1], piece, True) for piece in pieces]
    rivals = [run_layers(linear, layers, 1, exact) for exact in (False, True)]
    ours, exact, *plain = seconds_per_layer(*rivals, *(Rival(calls, 1) for calls in reads))
    size, rate = count_bytes(layers[0]), UNCACHED_BYTES / min(plain)
    note = f"{size / ours / 1e9:.1f} of {rate / 1e9:.1f} GB/s; exact: {size / exact / 1e9:.1f}"
    report(f"{name}, 1 token / plain read", ours, size / rate, note)


def time_reading(model: Model, dtype: torch.dtype) -> None:
    for bits, group_size in INTEGERS:
        layers = stored_copies([make_integers(*shape, bits, group_size, dtype) for shape in model.linears])
        compare_with_reading(f"{bits}-bit g{group_size}", cpu.int_linear, layers)


def run_torch_int4(layers: list[Layer], tokens: int) -> Rival:
    """In bfloat16, its fastest. Random codes are as good in its layout as in ours."""
    calls = [
        partial(
            torch._weight_int4pack_mm_for_cpu,
            torch.randn(tokens, layout.columns).bfloat16(),
            tensors["codes"].view(torch.uint8),
            layout.group_size,
            torch.ones(layout.num_groups, layout.rows, 2, dtype=torch.bfloat16),
        )
        for layer in layers
        for layout, tensors in layer
    ]
    return Rival(calls, len(layers))


def stored_dense(layer: Layer, dtype: torch.dtype) -> list[Layer]:
    return stored_copies(
        [(each, {"weight": torch.ones(each.rows, each.columns, dtype=dtype)}) for each, _ in layer]
    )


def dense_linear(x: Tensor, layout: object, tensors: Tensors, exact: bool) -> Tensor:
    return cpu.linear(x, tensors["weight"], exact)


def compare_with_dense(
    name: str, linear: Callable[..., Tensor], layers: list[Layer], dtype: torch.dtype
) -> None:
    dense, weights = stored_dense(layers[0], dtype), sum(each.rows * each.columns for each, _ in layers[0])
    for tokens in 16, 256:
        ours, plain = seconds_per_layer(
            run_layers(linear, layers, tokens), run_layers(dense_linear, dense, tokens)
        )
        report(
            f"{name}, {tokens} tokens / dense", ours, plain, f"{2 * tokens * weights / ours / 1e9:.0f} GOP/s"
        )


def time_batches(model: Model, dtype: torch.dtype) -> None:
    """4 bits beside our dense kernel and torch's for 4 bits."""
    for group_size in (size for size in (128, 64, 32) if model.hidden % size == 0):
        layer = [make_integers(*shape, 4, group_size, dtype) for shape in model.linears]
        layers, dense_layers = stored_copies(layer), stored_dense(layer, dtype)
        for tokens in 1, 16, 256:
            rival = run_layers(cpu.int_linear, layers, tokens)
            peers = (
                run_layers(dense_linear, dense_layers, tokens),
                run_torch_int4(layers[: rival.layers], tokens),
            )
            ours, plain, torchs = seconds_per_layer(rival, *peers)
            report(
                f"4-bit g{group_size}, {tokens} tokens / dense",
                ours,
                plain,
                f"torch's int4: {torchs * 1e6:,.0f}",
            )


def time_experts(model: Model, dtype: torch.dtype) -> None:
    """Beside plain layers of as many weights, at the tokens of the average expert in use."""
    if not model.experts:
        return
    shapes = model.linears[2:]
    stacks = stored_copies([make_integers(*shape, 4, 128, dtype, model.experts) for shape in shapes])[0]
    for tokens in 1, 16, 256:
        pairs, step = tokens * model.top_k, make_layout(1, 0, tokens)
        logits = torch.randn(max(1, model.experts // pairs), tokens, model.experts)
        routings = [cpu.route(each, model.top_k, True, step) for each in logits]
        calls = [
            partial(
                cpu.int_grouped_linear, torch.randn(pairs, stack[0].columns), *stack, None, routing, False
            )
            for routing in routings
            for stack in stacks
        ]
        used = round(np.mean([len(routing.experts.unique()) for routing in routings]))
        joined = stored_copies(
            [make_integers(used * rows, columns, 4, 128, dtype) for rows, columns in shapes]
        )
        plain = run_layers(cpu.int_linear, joined, round(pairs / used))
        times = seconds_per_layer(Rival(as_in_a_step(calls, tokens), len(routings)), plain)
        report(f"4-bit experts, {tokens} tokens / plain", *times)


def run_aqlm_package(layers: list[Layer], tokens: int) -> Rival:
    """A call for each projection, in float32 and with the codes as its kernel wants them."""
    from aqlm.inference_kernels.kernel_selector import get_forward_pass_kernel

    calls = []
    for layout, tensors in (each for layer in layers for each in layer):
        x, parts = torch.randn(tokens, layout.columns), tensors["codes"].tensor_split(layout.part_ends[:-1])
        for codes, books in zip(parts, tensors["codebooks"].float()[:, :, :, None], strict=True):
            scales = torch.ones(len(codes), 1, 1, 1)
            if layout.scheme.code_bits == 8:
                codes = codes.view(torch.int8).transpose(0, 1).contiguous()
            calls.append(partial(get_forward_pass_kernel(books, False), x, codes, books, scales, None))
    return Rival(calls, len(layers))


def time_aqlm(model: Model, dtype: torch.dtype) -> None:
    if not all(map(importlib.util.find_spec, ("aqlm", "scipy"))):
        print("AQLM is skipped: `pip install --no-deps aqlm scipy` installs the peer")
        return
    queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
    parts = [queries, keys, keys], [model.hidden], [model.mlp, model.mlp], [model.hidden]
    shapes = [(rows, columns) for rows, (_, columns) in zip(parts, model.linears, strict=True)]
    for books, bits, size in SCHEMES:
        scheme = Scheme(num_codebooks=books, code_bits=bits, group_size=size)
        layers = stored_copies([make_aqlm(*shape, scheme, dtype) for shape in shapes])
        for tokens in 1, 8:
            rivals = [run_layers(engine_aqlm.cpu.linear, layers, tokens, exact) for exact in (False, True)]
            # Its dequantized weights sweep the caches anyway.
            peer = run_aqlm_package(layers if bits == 8 else layers[:1], tokens)
            ours, exact, theirs = seconds_per_layer(*rivals, peer)
            report(
                f"AQLM {books}x{bits} g{size}, {tokens} tokens / aqlm",
                ours,
                theirs,
                f"exact: {exact * 1e6:,.0f}",
            )


SECTIONS = {"reading": time_reading, "batches": time_batches, "experts": time_experts, "aqlm": time_aqlm}

if __name__ == "__main__":
    run_sections(SECTIONS, "llama-3-8b", "float16", __doc__)
