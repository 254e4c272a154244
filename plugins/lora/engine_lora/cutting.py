"""Takes from a whole adapter what goes with one rank's share of the model."""

from functools import cache

import torch
from torch import Tensor

from engine.plugin import Adapter, LowRankUpdate, Module
from engine_lora.kernels.operands import BIAS, DOWN, RANK, UP
from engine_lora.layout import Layout, shape_of
from engine_lora.messages import PackedAdapter
from engine_lora.packing import lay_out, typed


def cut(adapter: PackedAdapter, layout: Layout) -> PackedAdapter:
    """A rank that has some of a module's inputs gives its part of the sum, as the base weight does."""
    values, updates, replacements = typed(adapter.values, layout.target.dtype), {}, {}

    def matrix(start: int, rows: int, columns: int) -> Tensor:
        return values[start : start + rows * columns].view(rows, columns)

    # Modules that share this must still hold one object.
    @cache
    def own_down(start: int, rank: int, num_inputs: int, own: range) -> Tensor:
        return matrix(start, rank, num_inputs)[:, own.start : own.stop]

    def own_outputs(tensor: Tensor, module: Module) -> Tensor:
        return torch.cat([tensor[span.start : span.stop] for span in layout.parts[module].outputs])

    for entry, module in enumerate(layout.whole_modules):
        if (part := layout.parts.get(module)) is None:
            continue
        if entry in adapter.replacements:
            whole = typed(adapter.replacements[entry], values.dtype).view(module.rows, module.columns)
            rows = layout.head_rows if module.kind == "head" else part.inputs
            replacements[module] = whole[rows.start : rows.stop]
        rank, down, up, bias = adapter.table[entry, [RANK, DOWN, UP, BIAS]].tolist()
        if rank:
            outputs, inputs = shape_of(module)
            # Of an embedding, only one rank's output counts. Any other bias must be added once.
            has_bias = bias >= 0 and (part.inputs.start == 0 or module.kind == "embedding")
            magnitudes = adapter.magnitudes.get(entry)
            updates[module] = LowRankUpdate(
                own_down(down, rank, inputs, part.inputs),
                own_outputs(matrix(up, rank, outputs).T, module),
                scale=1.0,
                bias=own_outputs(values[bias : bias + outputs], module) if has_bias else None,
                magnitudes=None if magnitudes is None else own_outputs(torch.from_numpy(magnitudes), module),
            )
    return lay_out(Adapter(updates, replacements), layout)
