"""Times the CPU kernels beside torch: `python benchmarks/cpu_kernels.py [--model NAME] [SECTION ...]`.

Each figure is the best of several runs. Weights and caches are cycled through, so that they come from memory
as they do in a model.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from cpu_timing import UNCACHED_BYTES, make_layout, rates, report, run_sections, seconds_per_call
from sizes import Model

from engine.kernels import HeadNorms, PagedCache, Rotation, TokenLayout, cpu, reference

BLOCK_SIZE = 16


def make_step(
    model: Model, dtype: torch.dtype, batch: int, cached: int, new: int
) -> tuple[PagedCache, TokenLayout]:
    blocks_each = -(-(cached + new) // BLOCK_SIZE)
    shape = 2, batch * blocks_each, model.kv_heads, BLOCK_SIZE, model.head_size
    keys, values = torch.empty(shape).uniform_(-1, 1).to(dtype)
    blocks, sequences = torch.randperm(len(keys), dtype=torch.int32), torch.arange(batch, dtype=torch.int32)
    return PagedCache(keys, values, blocks, sequences * blocks_each), make_layout(batch, cached, new)


def time_linear(model: Model, dtype: torch.dtype) -> None:
    """One layer's four linears, beside torch on float32 copies of the weights."""
    layer = [torch.randn(shape) for shape in model.linears]
    elements = sum(weight.numel() for weight in layer)
    copies = -(-UNCACHED_BYTES // (elements * dtype.itemsize))
    stored = [cpu.store_weight(weight.to(dtype)) for weight in layer * copies]
    wide = [weight.clone() for weight in layer * copies]
    for rows in 1, 4, 16, 64, 128, 512, 2048:
        if rows * elements > 2e11:
            continue
        x = {depth: torch.randn(rows, depth) for _, depth in model.linears}
        count = len(layer) * -(-copies // max(1, rows // 32))
        rivals = (
            [partial(linear, x[w.shape[1]], w, True) for w in weights[:count]]
            for linear, weights in ((cpu.linear, stored), (reference.linear, wide))
        )
        ours, torchs = (len(layer) * seconds for seconds in seconds_per_call(*rivals))
        note = rates(elements * dtype.itemsize, 2 * rows * elements, ours)
        report(f"linears, {rows} rows", ours, torchs, note)


def time_attention(model: Model, dtype: torch.dtype) -> None:
    for batch, cached, new in (
        (1, 128, 1),
        (1, 4096, 1),
        (16, 256, 1),
        (1, 0, 256),
        (1, 0, 2048),
        (1, 4096, 64),
    ):
        size = 2 * batch * (cached + new) * model.kv_heads * model.head_size * dtype.itemsize
        copies = min(30, -(-UNCACHED_BYTES // size)) if new == 1 else 1
        steps = [make_step(model, dtype, batch, cached, new) for _ in range(copies)]
        q = torch.randn(batch * new, model.heads, model.head_size)
        rivals = (
            [partial(attention, q, *step, model.head_size**-0.5, None, None) for step in steps]
            for attention in (cpu.attention, reference.attention)
        )
        ours, torchs = seconds_per_call(*rivals)
        operations = 4 * q.numel() * (cached + (new + 1) / 2)
        note = rates(size, operations, ours)
        report(f"attention, {batch} x ({cached} + {new} new)", ours, torchs, note)


def time_fp8_cache(model: Model, dtype: torch.dtype) -> None:
    """Decoding from an FP8 cache, beside the same kernel on an unquantized one."""
    q, types = torch.randn(1, model.heads, model.head_size), (dtype, torch.float8_e4m3fn, torch.float8_e5m2)
    for cached in 1024, 16384:
        copies = -(-UNCACHED_BYTES // (2 * cached * model.kv_heads * model.head_size))
        steps = ([make_step(model, stored, 1, cached, 1) for _ in range(copies)] for stored in types)
        rivals = ([partial(cpu.attention, q, *step, 0.1, None, None) for step in each] for each in steps)
        unquantized, *others = seconds_per_call(*rivals, budget=0.3)
        for stored, seconds in zip(types[1:], others, strict=True):
            report(f"{stored}, {cached} keys", seconds, unquantized)


def compare(label: str, operation: str, *arguments: Any) -> None:
    rivals = ([partial(getattr(kernels, operation), *arguments)] * 10 for kernels in (cpu, reference))
    report(f"{operation}, {label}", *seconds_per_call(*rivals, budget=0.1))


def time_rowwise(model: Model, dtype: torch.dtype) -> None:
    for rows in 1, 16, 512:
        x, label = torch.randn(rows, model.hidden), f"{rows} rows"
        compare(label, "add_rms_norm", x, x.clone(), torch.ones(model.hidden), 1e-5)
        compare(label, "gated_activation", torch.randn(rows, 2 * model.mlp), "silu")
        rotation = Rotation(1e5 ** -torch.linspace(0, 1, model.head_size // 2))
        sizes = [model.heads, model.kv_heads, model.kv_heads]
        qkv = torch.randn(rows, sum(sizes), model.head_size).split_with_sizes(sizes, 1)
        step = make_step(model, dtype, 1, 1000, rows)
        compare(label, "rope_and_cache", *qkv, None, rotation, *step)
        norms = HeadNorms(torch.ones(model.head_size), torch.ones(model.head_size), None, 1e-5)
        compare(f"normed, {label}", "rope_and_cache", *qkv, norms, rotation, *step)


def time_experts(model: Model, dtype: torch.dtype) -> None:
    """One layer's experts. Torch widens each matrix that it uses."""
    if not model.experts:
        return
    layer = [
        cpu.store_weight(*[torch.randn(1, *shape).to(dtype)] * model.experts) for shape in model.linears[2:]
    ]
    for tokens, is_skewed in (1, False), (16, False), (256, False), (1024, False), (256, True):
        time_grouped_linears(model, layer, tokens, is_skewed)
    for tokens in 1, 512:
        logits, layout = torch.randn(tokens, model.experts), make_layout(1, 0, tokens)
        routed = logits, model.top_k, True, layout
        compare(f"{tokens} rows", "route", *routed)
        outputs = torch.randn(tokens * model.top_k, model.hidden)
        compare(f"{tokens} rows", "mix_experts", outputs, cpu.route(*routed))


def time_grouped_linears(model: Model, layer: list[torch.Tensor], tokens: int, is_skewed: bool) -> None:
    """The note compares with `linear` on as many weights, at the rows of the average expert in use."""
    layout, pairs = make_layout(1, 0, tokens), tokens * model.top_k
    logits = torch.randn(max(1, model.experts // pairs), 1 if is_skewed else tokens, model.experts)
    routings = [cpu.route(each.expand(tokens, -1).contiguous(), model.top_k, True, layout) for each in logits]
    inputs = torch.randn(tokens, model.hidden), torch.randn(pairs, model.mlp)
    products = list(zip(inputs, layer, strict=True))
    calls = [(x, weights, None, routing, True) for routing in routings for x, weights in products]
    rivals = [[partial(kernels.grouped_linear, *call) for call in calls] for kernels in (cpu, reference)]

    used = round(np.mean([len(routing.experts.unique()) for routing in routings]))
    dense = [
        partial(cpu.linear, x[: round(pairs / used)], weights[first : first + used].flatten(0, 1), True)
        for first in range(0, used * len(routings), used)
        for x, weights in products
    ]
    ours, torchs, plain = (len(layer) * seconds for seconds in seconds_per_call(*rivals, dense))
    elements = sum(weights[0].numel() for weights in layer)
    note = rates(used * elements * layer[0].itemsize, 2 * pairs * elements, ours)
    note += f", {plain / ours:.0%} of linear's speed"
    report(f"{'the same ' if is_skewed else ''}experts, {tokens} rows", ours, torchs, note)


def time_sampling(model: Model, dtype: torch.dtype) -> None:
    logits, one = 3 * torch.randn(1, model.vocab_size), torch.ones(1)
    keys = torch.tensor([[1, 2]], dtype=torch.int32)
    compare("top-k", "cutoffs", logits, one, 0 * one, 50 * one.int(), None)
    compare("top-p", "cutoffs", logits, one, 0 * one, None, 0.9 * one)
    compare("all filters", "cutoffs", logits, one, 0.01 * one, 50 * one.int(), 0.9 * one)
    compare("greedy", "draw", logits, 0 * one, -torch.inf * one, keys)
    compare("unfiltered", "draw", logits, one, -torch.inf * one, keys)


SECTIONS = {
    "linear": time_linear,
    "attention": time_attention,
    "fp8_cache": time_fp8_cache,
    "rowwise": time_rowwise,
    "experts": time_experts,
    "sampling": time_sampling,
}


if __name__ == "__main__":
    run_sections(SECTIONS, "smollm2-135m", "bfloat16", __doc__)
