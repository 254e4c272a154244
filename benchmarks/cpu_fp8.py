"""Times the CPU kernels of FP8 weights: `python benchmarks/cpu_fp8.py [--model NAME] [blocks] [channels]`.

The figures are taken as in `cpu_packed.py`.
"""

from functools import partial

import torch
from cpu_packed import compare_with_dense, compare_with_reading, random_bytes, stored_copies
from cpu_timing import run_sections
from sizes import Model

from engine.kernels import Tensors
from engine.kernels.cpu import fp8
from engine.kernels.fp8 import TILE_ROWS, Fp8Layout


def make_weight(rows: int, columns: int, in_blocks: bool) -> tuple[Fp8Layout, Tensors]:
    group_rows, group_columns = (TILE_ROWS, 128) if in_blocks else (1, columns)
    layout = Fp8Layout(rows=rows, columns=columns, group_rows=group_rows, group_columns=group_columns)
    codes = random_bytes(torch.int16, *layout.codes_shape)
    return layout, {"codes": codes, "scales": torch.full(layout.scales_shape, 1e-4)}


def time_scheme(name: str, model: Model, dtype: torch.dtype) -> None:
    layers = stored_copies([make_weight(*shape, name == "blocks") for shape in model.linears])
    compare_with_reading(name, fp8.linear, layers)
    compare_with_dense(name, fp8.linear, layers, dtype)


if __name__ == "__main__":
    sections = {name: partial(time_scheme, name) for name in ("blocks", "channels")}
    run_sections(sections, "llama-3-8b", "bfloat16", __doc__)
