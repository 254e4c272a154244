"""Times the CPU kernels for GGUF's types: `python benchmarks/cpu_gguf.py [--model NAME] [TYPE ...]`.

The figures are taken as in `cpu_packed.py`. `versus_llama_cpp.py` compares whole models.
"""

from functools import partial

import torch
from cpu_packed import (
    Layer,
    compare_with_reading,
    dense_linear,
    random_bytes,
    run_layers,
    seconds_per_layer,
    stored_copies,
    stored_dense,
)
from cpu_timing import report, run_sections
from sizes import Model

from engine_gguf.block_types import BLOCK_TYPES
from engine_gguf.dummy import set_scales

DISTINCT_ROWS = 64  # which repeat, to save repacking


def make_layer(name: str, model: Model) -> Layer:
    block_type, layer = BLOCK_TYPES[name], []
    for rows, columns in model.linears:
        noise = random_bytes(
            torch.uint8, DISTINCT_ROWS, columns // block_type.columns * block_type.stored_bytes
        )
        tensors = block_type.repack(set_scales(block_type, noise, 0.02))
        repeated = {key: each[torch.arange(rows) % DISTINCT_ROWS] for key, each in tensors.items()}
        layer.append((block_type.layout(rows, columns), repeated))
    return layer


def time_type(name: str, model: Model, dtype: torch.dtype) -> None:
    """One token beside a plain read, and batches beside our dense kernel."""
    if any(columns % BLOCK_TYPES[name].columns for _, columns in model.linears):
        return
    layers, linear = stored_copies(make_layer(name, model)), BLOCK_TYPES[name].module("cpu").linear
    compare_with_reading(name, linear, layers)
    dense, weights = stored_dense(layers[0], dtype), sum(rows * columns for rows, columns in model.linears)
    for tokens in 16, 256:
        ours, plain = seconds_per_layer(
            run_layers(linear, layers, tokens), run_layers(dense_linear, dense, tokens)
        )
        report(
            f"{name}, {tokens} tokens / dense", ours, plain, f"{2 * tokens * weights / ours / 1e9:.0f} GOP/s"
        )


if __name__ == "__main__":
    run_sections({name: partial(time_type, name) for name in BLOCK_TYPES}, "llama-3-8b", "bfloat16", __doc__)
