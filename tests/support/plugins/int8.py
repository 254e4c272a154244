"""The smallest format: a reader and `dequantize`. Its layout is one scale per row."""

from dataclasses import dataclass

import torch

from engine.plugin import Format, PluginInfo, Weight, WeightSpec, hookimpl

INT8 = Format(name="int8", aliases=("int8_rows",), way_out="use a dense checkpoint")


@dataclass(frozen=True, eq=False)
class Int8Weight(Weight):
    def dequantize(self):
        return (self.tensors["codes"] * self.tensors["scales"]).to(self.target.compute_dtype)


class Int8Spec(WeightSpec):
    format = INT8

    def __init__(self, module, checkpoint):
        self.checkpoint = checkpoint
        self.parts = {
            "codes": checkpoint.expect(f"{module.name}.codes", (module.rows, module.columns), torch.int8),
            "scales": checkpoint.expect(f"{module.name}.scales", (module.rows, 1), torch.float32),
        }

    def nbytes(self, shard, target):
        return sum(part.nbytes for part in self.parts.values())

    def load(self, shard, target):
        tensors = {key: self.checkpoint.read(part.name, target.device) for key, part in self.parts.items()}
        return Int8Weight(tensors, target)


@hookimpl
def engine_plugin_info():
    return PluginInfo(api_version=1, summary="Rows of 8-bit integers", provides=(INT8,))


@hookimpl
def engine_load_weight(module, checkpoint):
    return Int8Spec(module, checkpoint) if f"{module.name}.codes" in checkpoint.tensors else None
