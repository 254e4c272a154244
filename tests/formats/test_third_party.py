"""A format unlike the built-in ones passes the kit: 8-bit floats under the usual name, and an option."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

import torch

from engine.plugin import Format, Options, PluginInfo, QuantizationConfig, Weight, WeightSpec, hookimpl
from engine.testing import FormatSuite, Packed, write_sample

NARROW = Format(name="Narrow")


class NarrowOptions(Options):
    narrow_gain: float = 1.0


class NarrowConfig(QuantizationConfig):
    weight_format = NARROW
    tensor_names = ("weight_scale",)

    exponent_bits: Literal[4] = 4


@cache
def all_values(device):
    return torch.arange(256, dtype=torch.uint8, device=device).view(torch.float8_e4m3fn).float().nan_to_num()


@dataclass(frozen=True, eq=False)
class NarrowWeight(Weight):
    gain: float

    def dequantize(self):
        values = self.tensors["table"][self.tensors["codes"].int()]
        return (values * self.tensors["scale"] * self.gain).to(self.target.compute_dtype)


class NarrowSpec(WeightSpec):
    format = NARROW

    def __init__(self, module, checkpoint, gain):
        self.checkpoint, self.gain = checkpoint, gain
        self.codes = checkpoint.expect(
            f"{module.name}.weight", (module.rows, module.columns), torch.float8_e4m3fn
        )
        self.scale = checkpoint.expect(f"{module.name}.weight_scale", (1,), torch.float32)

    def nbytes(self, shard, target):
        return self.codes.nbytes + 4 + 1024

    def load(self, shard, target):
        codes, scale = (self.checkpoint.read(part.name, target.device) for part in (self.codes, self.scale))
        tensors = {"codes": codes.view(torch.uint8), "scale": scale, "table": all_values(target.device)}
        return NarrowWeight(tensors, target, self.gain)


class NarrowPlugin:
    @hookimpl
    def engine_plugin_info(self):
        return PluginInfo(api_version=1, options=NarrowOptions, provides=(NARROW,))

    @hookimpl
    def engine_load_weight(self, module, checkpoint, settings):
        gain = settings[NarrowOptions].narrow_gain
        return (
            NarrowSpec(module, checkpoint, gain)
            if NarrowConfig.for_module(module, checkpoint, settings)
            else None
        )


class TestNarrow(FormatSuite):
    format_name = "Narrow"

    @classmethod
    def make_sample(cls, folder):
        def pack(name, matrix):
            codes = (matrix * 64).to(torch.float8_e4m3fn)
            tensors = {"weight": codes, "weight_scale": torch.tensor([1 / 128])}
            return Packed(tensors, codes.float() / 64) if name.endswith("_proj") else None

        sample = write_sample(folder, pack, {"quant_method": "narrow"})
        return replace(sample, plugins=[NarrowPlugin], options={"narrow_gain": 2})
