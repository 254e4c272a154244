"""Times the Triton kernels at the shapes of a published model, beside torch's own.

    python benchmarks/gpu_kernels.py [--model NAME] [SECTION ...]

Every figure is the median over replays of a CUDA graph whose calls rotate through more weights or caches than
the L2 cache holds.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import product

import numpy as np
import torch
from gpu_timing import BYTES_PER_US, FLOPS_PER_US, microseconds, randn, run_sections
from sizes import Model
from torch import Tensor
from torch.nn import functional

from engine.kernels import HeadNorms, PagedCache, Rotation, TokenLayout, load_kernels
from engine.kernels.layout import cut_tiles

COPIES = 8
CACHE_TYPES = {"bf16": torch.bfloat16, "e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
# Query heads, KV heads and head size: Qwen3.5's 27B and 35B-A3B, and the full layers of Gemma 4's 31B.
LARGE_HEADS = (24, 4, 256), (16, 2, 256), (32, 4, 512)
kernels = load_kernels("triton")


@cache
def weights(model: Model, name: str) -> list[Tensor]:
    return [randn(*model.shapes[name]).div_(64) for _ in range(2 if name == "head" else COPIES)]


def step(
    model: Model, sequences: int, new: int, context: int, block_size: int = 16
) -> tuple[TokenLayout, list[PagedCache]]:
    """Sequences that each end with `new` tokens of this step, in scattered blocks."""
    firsts, lengths = np.full(sequences, context - new), np.full(sequences, new)
    rows = np.arange(sequences * new)
    parts = context - new + rows % new, rows // new, *cut_tiles(firsts, lengths), firsts + lengths
    layout = TokenLayout(*(torch.tensor(part, dtype=torch.int32, device="cuda") for part in parts))
    table_length = -(-context // block_size)
    blocks = torch.randperm(sequences * table_length, dtype=torch.int32, device="cuda")
    starts = torch.arange(sequences, dtype=torch.int32, device="cuda") * table_length
    shape = len(blocks), model.kv_heads, block_size, model.head_size
    return layout, [PagedCache(randn(*shape), randn(*shape), blocks, starts) for _ in range(COPIES)]


def rope_of(model: Model) -> tuple[HeadNorms | None, Rotation]:
    gain = torch.ones(model.head_size, device="cuda")
    frequencies = 5e5 ** -torch.linspace(0, 1, model.head_size // 2, device="cuda")
    return HeadNorms(gain, gain, None, 1e-6) if model.has_head_norms else None, Rotation(frequencies)


def split_heads(model: Model, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = qkv.view(len(qkv), -1, model.head_size).tensor_split([model.heads, -model.kv_heads], 1)
    return q, k, v


def feed_forward(model: Model, x: Tensor, copy: int, layout: TokenLayout) -> Tensor:
    gate_up, down = weights(model, "gate_up")[copy], weights(model, "down")[copy]
    if not model.experts:
        return kernels.linear(
            kernels.gated_activation(kernels.linear(x, gate_up, False), "silu"), down, False
        )
    logits = kernels.linear(x, weights(model, "router")[copy], False)
    routing = kernels.route(logits, model.top_k, True, layout)
    x = kernels.gated_activation(kernels.grouped_linear(x, gate_up, None, routing, False), "silu")
    return kernels.mix_experts(kernels.grouped_linear(x, down, None, routing, False), routing)


def time_layer(model: Model, layout: TokenLayout, caches: list[PagedCache]) -> float:
    gain, rope = torch.ones(model.hidden, device="cuda"), rope_of(model)
    inputs = randn(len(layout.positions), model.hidden)

    def add_and_normalize(x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        x = kernels.rms_norm(x, gain, 1e-5) if model.has_output_norms else x
        return kernels.add_rms_norm(x, residual, gain, 1e-5)

    def forward() -> None:
        x = residual = inputs
        for copy, kv in 2 * list(enumerate(caches)):
            x, residual = add_and_normalize(x, residual)
            qkv = split_heads(model, kernels.linear(x, weights(model, "qkv")[copy], False))
            q = kernels.rope_and_cache(*qkv, *rope, kv, layout)
            x = kernels.attention(q, kv, layout, 0.088, None, model.soft_cap)
            x, residual = add_and_normalize(kernels.linear(x, weights(model, "o")[copy], False), residual)
            x = feed_forward(model, x, copy, layout)

    return microseconds([forward], replays=5) / (2 * COPIES)


def linear(model: Model) -> None:
    matrices = [name for name, shape in model.shapes.items() if len(shape) == 2]
    for rows, name in product((1, 2, 8, 16, 32, 64), matrices):
        x, copies = randn(rows, model.shapes[name][1]), weights(model, name)
        ours = microseconds([partial(kernels.linear, x, weight, False) for weight in copies])
        cublas = microseconds([partial(functional.linear, x, weight) for weight in copies])
        print(f"{name:8}{rows:3} rows {ours:7.1f} us   cuBLAS {cublas:7.1f}")


def experts(model: Model) -> None:
    """The floor is an H100's, for the experts in use. The peer is given its rows already in order."""
    for tokens in (1, 2, 8, 64, 512, 2048, 8192) if model.experts else ():
        layout, _ = step(model, 1, tokens, tokens)
        route = partial(kernels.route, randn(tokens, model.experts), model.top_k, True, layout)
        routing, pairs = route(), tokens * model.top_k
        mixes = [partial(kernels.mix_experts, randn(pairs, model.hidden), routing) for _ in range(COPIES)]
        routed, mixed = microseconds([route] * COPIES), microseconds(mixes)
        print(f"{tokens:5} tokens: route {routed:.1f} us   mix_experts {mixed:.1f}")
        counts = routing.experts.flatten().bincount(minlength=model.experts)
        ends, used = counts.cumsum(0).int(), int(counts.count_nonzero())
        for name, rows in ("gate_up", tokens), ("down", pairs):
            (_, outputs, inputs), copies = model.shapes[name], weights(model, name)
            x, in_order = randn(rows, inputs), randn(pairs, inputs)
            ours = microseconds(
                [partial(kernels.grouped_linear, x, w, None, routing, False) for w in copies], 3
            )
            peer = microseconds([partial(torch._grouped_mm, in_order, w.mT, ends) for w in copies], 3)
            floor = 2 * outputs * inputs * max(used / BYTES_PER_US, pairs / FLOPS_PER_US)
            print(f"{name:>13} {ours:7.1f} us   torch._grouped_mm {peer:7.1f}   floor {floor:7.1f}")


def attention(model: Model) -> None:
    decodes = (1, 192), (1, 8192), (1, 131072), (8, 2048), (64, 192), (64, 4096), (1024, 192)
    prefills = (16, 128), (1, 2048), (1, 8192)
    for sequences, new, context in [(n, 1, c) for n, c in decodes] + [(n, c, c) for n, c in prefills]:
        layout, caches = step(model, sequences, new, context)
        q = randn(sequences * new, model.heads, model.head_size)
        ours = microseconds(
            [partial(kernels.attention, q, kv, layout, 0.088, None, model.soft_cap) for kv in caches]
        )
        q = randn(sequences, model.heads, new, model.head_size)
        attend = partial(functional.scaled_dot_product_attention, q, is_causal=new > 1, enable_gqa=True)
        dense = sequences, model.kv_heads, context, model.head_size
        sdpa = microseconds([partial(attend, kv.keys.view(dense), kv.values.view(dense)) for kv in caches])
        print(f"{sequences:5} x {new:4} tokens on {context:6} keys {ours:8.1f} us   unpaged SDPA {sdpa:8.1f}")


def cache_types(model: Model) -> None:
    """Attention with the model's heads, and with larger ones. The floor is for reading 16 bits on an H100."""
    steps = (1, 1, 192), (1, 1, 32768), (8, 1, 8192), (64, 1, 2048), (1, 2048, 2048), (1, 2048, 8192)
    for heads, kv_heads, size in (model.heads, model.kv_heads, model.head_size), *LARGE_HEADS:
        print(f"{heads} heads of {size} on {kv_heads} KV heads")
        for sequences, new, context in steps:
            layout, caches = step(replace(model, kv_heads=kv_heads, head_size=size), sequences, new, context)
            q, times = randn(sequences * new, heads, size), []
            for name, dtype in CACHE_TYPES.items():
                stored = [replace(kv, keys=kv.keys.to(dtype), values=kv.values.to(dtype)) for kv in caches]
                calls = [partial(kernels.attention, q, kv, layout, size**-0.5, None, None) for kv in stored]
                times.append(f"{name} {microseconds(calls, 5):7.1f} us")
            floor = 2 * caches[0].keys.nbytes / BYTES_PER_US
            print(
                f"{sequences:5} x {new:4} tokens on {context:5} keys",
                *times,
                f"floor {floor:6.1f}",
                sep="   ",
            )


def rowwise(model: Model) -> None:
    gain = randn(model.hidden, dtype=torch.float32)
    for rows in 1, 64, 2048:
        layout, caches = step(model, 1, rows, rows)
        addends, qkvs = randn(COPIES, 2, rows, model.hidden), randn(COPIES, rows, model.shapes["qkv"][0])
        norms = [partial(kernels.add_rms_norm, x, y, gain, 1e-5) for x, y in addends]
        gate_ups = randn(COPIES, rows * (model.top_k or 1), 2 * model.mlp)
        gates = [partial(kernels.gated_activation, gate_up, "silu") for gate_up in gate_ups]
        ropes = [
            partial(kernels.rope_and_cache, *split_heads(model, qkv), *rope_of(model), caches[0], layout)
            for qkv in qkvs
        ]
        norm, gate, rope = microseconds(norms), microseconds(gates), microseconds(ropes)
        print(f"{rows:5} rows: add_rms_norm {norm:5.1f} us   gated_activation {gate:5.1f}   rope {rope:5.1f}")


def sampling(model: Model) -> None:
    for rows in 1, 64, 1024:
        logits, ones = 3 * randn(rows, model.vocab_size, dtype=torch.float32), torch.ones(rows, device="cuda")
        keys = torch.randint(2**31, (rows, 2), dtype=torch.int32, device="cuda")
        calls: dict[str, Callable[[], object]] = {
            "draw": partial(kernels.draw, logits, ones, -torch.inf * ones, keys),
            "min-p": partial(kernels.cutoffs, logits, ones, 0.05 * ones, None, None),
            "top-k": partial(kernels.cutoffs, logits, ones, 0 * ones, 50 * ones.int(), None),
            "top-p": partial(kernels.cutoffs, logits, ones, 0 * ones, None, 0.9 * ones),
            "both": partial(kernels.cutoffs, logits, ones, 0 * ones, 50 * ones.int(), 0.9 * ones),
            "torch.sort": logits.sort,
        }
        times = (f"{name} {microseconds([call] * 2):.0f} us" for name, call in calls.items())
        print(f"{rows:5} rows:", "   ".join(times))


def layers(model: Model) -> None:
    for sequences, new, context in *((n, 1, 192) for n in (1, 2, 8, 16, 32, 64, 1024)), (1, 2048, 2048):
        layer = time_layer(model, *step(model, sequences, new, context))
        print(f"{sequences:5} x {new:4} tokens on {context:4} keys {layer:7.1f} us a layer")


if __name__ == "__main__":
    run_sections(
        "Time the Triton kernels.", linear, experts, attention, cache_types, rowwise, sampling, layers
    )
