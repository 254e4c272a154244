"""Times the CPU kernels for NF4: `python benchmarks/cpu_bitsandbytes.py [--model NAME]`.

The figures are taken as in `cpu_packed.py`.
"""

import torch
from cpu_packed import compare_with_dense, compare_with_reading, random_bytes, stored_copies
from cpu_timing import run_sections
from sizes import Model

from engine_bitsandbytes.cpu import linear
from engine_bitsandbytes.layout import Layout

BLOCK_SIZE = 64


def time_nf4(model: Model, dtype: torch.dtype) -> None:
    """One token beside a plain read, and batches beside our dense kernel."""
    layer = [
        (
            Layout("nf4", rows, columns, BLOCK_SIZE),
            {
                "codes": random_bytes(torch.int32, rows, columns // 8),
                "scales": torch.rand(rows, columns // BLOCK_SIZE) / 16,
            },
        )
        for rows, columns in model.linears
    ]
    layers = stored_copies(layer)
    compare_with_reading("NF4", linear, layers)
    compare_with_dense("NF4", linear, layers, dtype)


if __name__ == "__main__":
    run_sections({"nf4": time_nf4}, "llama-3-8b", "bfloat16", __doc__)
