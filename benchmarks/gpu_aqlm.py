"""Times the AQLM kernels at the shapes of a published model, beside those of the `aqlm` package.

    python benchmarks/gpu_aqlm.py [--model NAME] [--tokens N ...] [SCHEME ...]

Every figure is in microseconds, from a CUDA graph whose calls rotate through more weights than the L2 cache
holds. `aqlm` cannot join projections; in its favour, it gets each joined matrix whole, with one set of
codebooks. For a mixture of experts, the experts are timed.
"""

import argparse
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from itertools import accumulate

import torch
from gpu_timing import microseconds, randn, route_at_random
from sizes import Model
from torch import Tensor

from engine.bench.shapes import SHAPES
from engine.kernels import Tensors
from engine_aqlm import gpu
from engine_aqlm.layout import Layout, Scheme

SCHEMES = {
    "1x16": Scheme(num_codebooks=1, code_bits=16, group_size=8),
    "2x8": Scheme(num_codebooks=2, code_bits=8, group_size=8),
    "1x16g16": Scheme(num_codebooks=1, code_bits=16, group_size=16),
    "1x8": Scheme(num_codebooks=1, code_bits=8, group_size=8),
    "8x8g32": Scheme(num_codebooks=8, code_bits=8, group_size=32),
}
# Those for which `aqlm` has CUDA kernels.
PEER_SCHEMES = "1x16", "2x8", "1x16g16", "1x8"
ROTATED_BYTES = 150 << 20
DTYPE = torch.float16


def layouts_of(model: Model, scheme: Scheme) -> dict[str, Layout]:
    queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
    parts = {
        "qkv": (queries, keys, keys),
        "o": (model.hidden,),
        "gate_up": (model.mlp,) * 2,
        "down": (model.hidden,),
    }
    names = ("gate_up", "down") if model.experts else parts
    return {name: Layout(scheme, tuple(accumulate(parts[name])), model.shapes[name][-1]) for name in names}


def random_copies(layout: Layout, *stack: int) -> list[Tensors]:
    scheme, entries = layout.scheme, 1 << layout.scheme.code_bits
    shape = *stack, layout.rows, layout.num_groups, scheme.num_codebooks
    codes = torch.randint(entries, shape, dtype=torch.int32, device="cuda")
    books = len(layout.part_ends), scheme.num_codebooks, entries, scheme.group_size
    tensors = {
        "codes": codes.to(torch.uint8 if scheme.code_bits <= 8 else torch.int16),
        "codebooks": randn(*stack, *books, dtype=DTYPE),
        "scales": randn(*stack, layout.rows, dtype=torch.float32) / 64,
    }
    count = max(ROTATED_BYTES // tensors["codes"].nbytes, 6)
    return [{name: tensor.clone() for name, tensor in tensors.items()} for _ in range(count)]


def peer_of(layout: Layout, tensors: Tensors) -> Callable[[Tensor], Tensor]:
    from aqlm import QuantizedLinear

    scheme = layout.scheme
    sizes = layout.columns, layout.rows, scheme.group_size, 1, scheme.num_codebooks, scheme.code_bits
    peer = QuantizedLinear(*sizes, bias=False, device="cuda", dtype=DTYPE)
    peer.codes.copy_(tensors["codes"])
    peer.codebooks.copy_(tensors["codebooks"][0, :, :, None])
    peer.scales.copy_(tensors["scales"].view(-1, 1, 1, 1))
    return peer


def time_linear(layout: Layout, copies: list[Tensors], tokens: int) -> float:
    x = randn(tokens, layout.columns, dtype=DTYPE)
    return microseconds([partial(gpu.linear, x, layout, tensors, False) for tensors in copies])


def time_peer(layout: Layout, copies: list[Tensors], tokens: int) -> float:
    x = randn(tokens, layout.columns, dtype=DTYPE)
    return microseconds([partial(peer_of(layout, tensors), x) for tensors in copies])


def time_experts(model: Model, layout: Layout, copies: list[Tensors], tokens: int) -> float:
    routing = route_at_random(model, tokens)
    is_down = len(layout.part_ends) == 1
    x = randn(tokens * model.top_k if is_down else tokens, layout.columns, dtype=DTYPE)
    return microseconds(
        [partial(gpu.grouped_linear, x, layout, stack, None, routing, False) for stack in copies]
    )


def report(model: Model, scheme: str, batches: list[int], has_peer: bool) -> None:
    layouts = layouts_of(model, SCHEMES[scheme])
    stack = (model.experts,) if model.experts else ()
    matrices = [(layout, random_copies(layout, *stack)) for layout in layouts.values()]
    time_ours = partial(time_experts, model) if model.experts else time_linear
    print(f"\n{scheme:8}", *(f"{name:>8}" for name in (*layouts, "all", *["aqlm"] * has_peer)))
    for tokens in batches:
        times = [time_ours(*matrix, tokens) for matrix in matrices]
        times.append(sum(times))
        if has_peer:
            times.append(sum(time_peer(*matrix, tokens) for matrix in matrices))
        print(f"{tokens:8}", *(f"{time:8.1f}" for time in times))


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the AQLM kernels.")
    parser.add_argument("schemes", nargs="*", help=f"any of {', '.join(SCHEMES)}; by default all")
    parser.add_argument("--model", choices=SHAPES, default="llama-3-8b")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 64, 2048])
    args = parser.parse_args()
    model, is_installed = Model.named(args.model), find_spec("aqlm") is not None
    print(torch.cuda.get_device_name())
    if not is_installed:
        print("The aqlm package is not installed, so its kernels are left out.")
    for scheme in args.schemes or SCHEMES:
        report(model, scheme, args.tokens, is_installed and scheme in PEER_SCHEMES and not model.experts)


if __name__ == "__main__":
    main()
