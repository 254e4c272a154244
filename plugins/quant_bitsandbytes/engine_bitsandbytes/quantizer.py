"""Rounds to the bits that bitsandbytes gives. Its CPU and CUDA code settle close calls in different ways."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from engine.plugin import Target
from engine_bitsandbytes.tables import TABLES, QuantType

BLOCK_SIZE, NESTED_BLOCK_SIZE = 64, 256
_HOST = torch.device("cpu")
_TINY = 1e-38  # keeps the inverse of a scale finite
_GRID_STEPS = 2**16 - 1
# The points between neighbouring values, as the CUDA library has them. Some are a few bits off the middle.
_NF4_BOUNDS = (
    *(-0.84809643, -0.6106329, -0.45999527, -0.33967942, -0.2346074, -0.13791174, -0.045525018, 0.03979015),
    *(0.120255254, 0.20352125, 0.29201376, 0.38931254, 0.5016634, 0.6427869, 0.8614784),
)
_FP4_BOUNDS = 0.00260417, 0.0859375, 0.20833333, 0.29166667, 0.4166667, 0.583333, 0.8333333
_FP4_SIGN = 8


class Quantizer(ABC):
    @staticmethod
    def of(target: Target) -> "Quantizer":
        return _CpuQuantizer() if target.device.type == "cpu" else _CudaQuantizer(target)

    def find_codes(self, weights: Tensor, scales: Tensor, quant_type: QuantType) -> Tensor:
        """Two to a byte, the first in its high half."""
        codes = self._encode(self._normalize(weights, scales, BLOCK_SIZE), quant_type)
        return codes[::2] << 4 | codes[1::2]

    def round_scales(self, scales: Tensor) -> Tensor:
        """Double quantization, and back: the scales of a whole matrix, less their mean, get 8 bits each."""
        table, offset = _nested_table().to(scales.device), scales.mean()
        nested_scales = find_scales(scales - offset, NESTED_BLOCK_SIZE)
        values = self._normalize(scales - offset, nested_scales, NESTED_BLOCK_SIZE)
        return expand_scales(self._encode_nested(values, _midpoints(table)), table, nested_scales, offset)

    def _normalize(self, values: Tensor, scales: Tensor, block_size: int) -> Tensor:
        return (_blocks(values, block_size) * self._invert(scales)[:, None]).flatten()[: values.numel()]

    @abstractmethod
    def _invert(self, scales: Tensor) -> Tensor: ...

    @abstractmethod
    def _encode(self, values: Tensor, quant_type: QuantType) -> Tensor: ...

    @abstractmethod
    def _encode_nested(self, values: Tensor, bounds: Tensor) -> Tensor: ...


class _CpuQuantizer(Quantizer):
    def _invert(self, scales: Tensor) -> Tensor:
        return scales.clamp(min=_TINY).reciprocal()

    def _encode(self, values: Tensor, quant_type: QuantType) -> Tensor:
        table, order = _sort(TABLES[quant_type], values.device)
        return order.index_select(0, _rank(values, _midpoints(table).tolist()))

    def _encode_nested(self, values: Tensor, bounds: Tensor) -> Tensor:
        """They are first rounded to an even grid, so 1 in 700 misses the nearest code."""
        steps = ((values + 1) / 2 * _GRID_STEPS + 0.5).floor()
        return torch.bucketize(2 * steps / _GRID_STEPS - 1, bounds, out_int32=True)


class _CudaQuantizer(Quantizer):
    """A block of zeros turns into NaN, which exceeds no bound."""

    def __init__(self, target: Target) -> None:
        self._has_triton = target.kernel_set == "triton"

    def _invert(self, scales: Tensor) -> Tensor:
        if not self._has_triton:
            return scales.reciprocal()
        from engine_bitsandbytes.gpu.inverse import invert

        return invert(scales)

    def _encode(self, values: Tensor, quant_type: QuantType) -> Tensor:
        if quant_type == "nf4":
            return _rank(values, _NF4_BOUNDS).byte()
        _, order = _sort(TABLES[quant_type][:_FP4_SIGN], values.device)
        return order.index_select(0, _rank(values.abs(), _FP4_BOUNDS)) | (values < 0).byte() * _FP4_SIGN

    def _encode_nested(self, values: Tensor, bounds: Tensor) -> Tensor:
        """A tie goes to the even code."""
        below, above = (torch.bucketize(values, bounds, out_int32=True, right=side) for side in (False, True))
        return below.where(below % 2 == 0, above)


def find_scales(weights: Tensor, block_size: int = BLOCK_SIZE) -> Tensor:
    return _blocks(weights, block_size).abs().amax(1).float()


def expand_scales(codes: Tensor, table: Tensor, nested_scales: Tensor, offset: Tensor | float) -> Tensor:
    values = _blocks(table.index_select(0, codes.int()), NESTED_BLOCK_SIZE)
    return values.mul_(nested_scales[:, None]).add_(offset).flatten()[: len(codes)]


def _blocks(values: Tensor, size: int) -> Tensor:
    """The last is filled up with zeros."""
    missing = -values.numel() % size
    return (functional.pad(values.flatten(), (0, missing)) if missing else values).view(-1, size)


def _rank(values: Tensor, bounds: Iterable[float]) -> Tensor:
    """How many of the bounds each exceeds. On a CPU, this is five times as fast as `bucketize`."""
    ranks, is_above = torch.zeros_like(values), torch.empty_like(values)
    for bound in bounds:
        ranks += torch.gt(values, bound, out=is_above)
    return ranks.int()


def _midpoints(table: Tensor) -> Tensor:
    return (table[:-1] + table[1:]) / 2


def _sort(table: tuple[float, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """The values in order, and the code of each."""
    values, order = torch.tensor(table, dtype=torch.float32, device=device).sort(stable=True)
    return values, order.byte()


@cache
def _nested_table() -> Tensor:
    """256 values from -1 to 1. Each of seven decades has twice as many as the one below."""
    edges = (torch.linspace(0.1, 1, 2**decade + 1, dtype=torch.float32, device=_HOST) for decade in range(7))
    positive = torch.cat([10 ** (decade - 6) * _midpoints(each) for decade, each in enumerate(edges)])
    return torch.cat([-positive.flip(0), positive.new_zeros(1), positive, positive.new_ones(1)])
