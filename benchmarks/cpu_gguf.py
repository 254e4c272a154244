"""Times the CPU kernels for GGUF's types: `python benchmarks/cpu_gguf.py [--model NAME] [TYPE ...]`.

The figures are taken as in `cpu_packed.py`. `versus_llama_cpp.py` compares whole models.
"""

from functools import partial

import torch
from cpu_packed import Layer, compare_with_dense, compare_with_reading, random_bytes, stored_copies
from cpu_timing import run_sections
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
    compare_with_dense(name, linear, layers, dtype)


if __name__ == "__main__":
    run_sections({name: partial(time_type, name) for name in BLOCK_TYPES}, "llama-3-8b", "bfloat16", __doc__)
