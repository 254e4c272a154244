"""Times the Triton kernels at the shapes of Llama-3-8B, beside cuBLAS and SDPA.

    python benchmarks/gpu_kernels.py [linear] [attention] [rowwise] [sampling] [layers]

Every figure is the median over replays of a CUDA graph whose calls rotate through more weights or caches than
the L2 cache holds.
"""

import argparse
import statistics
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels import PagedCache, TokenLayout, load_kernels
from engine.kernels.layout import cut_tiles

HIDDEN, HEADS, KV_HEADS, HEAD_SIZE, MLP, VOCAB_SIZE = 4096, 32, 8, 128, 14336, 128256
LINEARS = {
    "qkv": ((HEADS + 2 * KV_HEADS) * HEAD_SIZE, HIDDEN),
    "o": (HIDDEN, HEADS * HEAD_SIZE),
    "gate_up": (2 * MLP, HIDDEN),
    "down": (HIDDEN, MLP),
    "head": (VOCAB_SIZE, HIDDEN),
}
COPIES = 8
kernels = load_kernels("triton")


def microseconds(calls: Sequence[Callable[[], object]], replays: int = 9) -> float:
    """The time of one of these calls."""
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(capture_stream()):
        torch.cuda.synchronize()
        graph.capture_begin()
        for call in calls:
            call()
        graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    milliseconds: list[float] = [start.elapsed_time(end) for start, end in pairwise(events)]
    return statistics.median(milliseconds) * 1000 / len(calls)


@cache
def capture_stream() -> torch.cuda.Stream:
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        # cuBLAS allocates a workspace on a stream's first call.
        randn(64, 64) @ randn(64, 64)
    return stream


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


@cache
def weights(name: str) -> list[Tensor]:
    return [randn(*LINEARS[name]) / 64 for _ in range(2 if name == "head" else COPIES)]


def step(
    sequences: int, new: int, context: int, block_size: int = 16
) -> tuple[TokenLayout, list[PagedCache]]:
    """Sequences that each end with `new` tokens of this step, in scattered blocks."""
    firsts, lengths = np.full(sequences, context - new), np.full(sequences, new)
    rows = np.arange(sequences * new)
    parts = context - new + rows % new, rows // new, *cut_tiles(firsts, lengths)
    layout = TokenLayout(*(torch.tensor(part, dtype=torch.int32, device="cuda") for part in parts))
    table_length = -(-context // block_size)
    blocks = torch.randperm(sequences * table_length, dtype=torch.int32, device="cuda")
    starts = torch.arange(sequences, dtype=torch.int32, device="cuda") * table_length
    shape = len(blocks), KV_HEADS, block_size, HEAD_SIZE
    return layout, [PagedCache(randn(*shape), randn(*shape), blocks, starts) for _ in range(COPIES)]


def time_attention(layout: TokenLayout, caches: list[PagedCache]) -> float:
    q = randn(len(layout.positions), HEADS, HEAD_SIZE)
    return microseconds([partial(kernels.attention, q, each, layout, 0.088, None, None) for each in caches])


def time_layer(layout: TokenLayout, caches: list[PagedCache]) -> float:
    gain = torch.ones(HIDDEN, device="cuda")
    frequencies = 5e5 ** -torch.linspace(0, 1, HEAD_SIZE // 2, device="cuda")
    inputs = randn(len(layout.positions), HIDDEN)

    def forward() -> None:
        x = residual = inputs
        for index, kv in enumerate(2 * caches):
            qkv, o, gate_up, down = (
                weights(name)[index % COPIES] for name in ("qkv", "o", "gate_up", "down")
            )
            x, residual = kernels.add_rms_norm(x, residual, gain, 1e-5)
            q = kernels.rope_and_cache(kernels.linear(x, qkv, False), frequencies, 1.0, kv, layout)
            x = kernels.linear(kernels.attention(q, kv, layout, 0.088, None, None), o, False)
            x, residual = kernels.add_rms_norm(x, residual, gain, 1e-5)
            x = kernels.linear(
                kernels.gated_activation(kernels.linear(x, gate_up, False), "silu"), down, False
            )

    return microseconds([forward], replays=5) / (2 * COPIES)


def linear() -> None:
    for rows in 1, 2, 8, 16, 32, 64:
        for name, (_, inputs) in LINEARS.items():
            x = randn(rows, inputs)
            ours = microseconds([partial(kernels.linear, x, weight, False) for weight in weights(name)])
            cublas = microseconds([partial(functional.linear, x, weight) for weight in weights(name)])
            print(f"{name:8}{rows:3} rows {ours:7.1f} us   cuBLAS {cublas:7.1f}")


def attention() -> None:
    decodes = (1, 192), (1, 8192), (1, 131072), (8, 2048), (64, 192), (64, 4096), (1024, 192)
    prefills = (16, 128), (1, 2048), (1, 8192)
    for sequences, new, context in [(n, 1, c) for n, c in decodes] + [(n, c, c) for n, c in prefills]:
        layout, caches = step(sequences, new, context)
        ours = time_attention(layout, caches)
        q = randn(sequences, HEADS, new, HEAD_SIZE)
        attend = partial(functional.scaled_dot_product_attention, q, is_causal=new > 1, enable_gqa=True)
        dense = sequences, KV_HEADS, context, HEAD_SIZE
        sdpa = microseconds([partial(attend, kv.keys.view(dense), kv.values.view(dense)) for kv in caches])
        print(f"{sequences:5} x {new:4} tokens on {context:6} keys {ours:8.1f} us   unpaged SDPA {sdpa:8.1f}")


def rowwise() -> None:
    gain, frequencies = randn(HIDDEN, dtype=torch.float32), torch.rand(HEAD_SIZE // 2, device="cuda")
    for rows in 1, 64, 2048:
        layout, caches = step(1, rows, rows)
        norms = [partial(kernels.add_rms_norm, x, y, gain, 1e-5) for x, y in randn(COPIES, 2, rows, HIDDEN)]
        gates = [partial(kernels.gated_activation, randn(rows, 2 * MLP), "silu") for _ in caches]
        qkvs = randn(COPIES, rows, LINEARS["qkv"][0])
        ropes = [partial(kernels.rope_and_cache, qkv, frequencies, 1.0, caches[0], layout) for qkv in qkvs]
        norm, gate, rope = microseconds(norms), microseconds(gates), microseconds(ropes)
        print(f"{rows:5} rows: add_rms_norm {norm:5.1f} us   gated_activation {gate:5.1f}   rope {rope:5.1f}")


def sampling() -> None:
    for rows in 1, 64, 1024:
        logits, ones = 3 * randn(rows, VOCAB_SIZE, dtype=torch.float32), torch.ones(rows, device="cuda")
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


def layers() -> None:
    for sequences, new, context in *((n, 1, 192) for n in (1, 2, 8, 16, 32, 64, 1024)), (1, 2048, 2048):
        layer = time_layer(*step(sequences, new, context))
        print(f"{sequences:5} x {new:4} tokens on {context:4} keys {layer:7.1f} us a layer")


def main() -> None:
    sections = {section.__name__: section for section in (linear, attention, rowwise, sampling, layers)}
    parser = argparse.ArgumentParser(description="Time the Triton kernels.")
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)}; by default all")
    names = parser.parse_args().sections or sections
    print(torch.cuda.get_device_name())
    for name in names:
        print(f"\n{name}")
        sections[name]()


if __name__ == "__main__":
    main()
