"""The one layout of FP8 weights, `weight = value * scale`, that all devices read; and its kernels in torch.

- `codes`: int16 `[rows, stored_columns / 2]`. The bytes of float8_e4m3fn, in the order that `integers.py`
  gives 8-bit codes. Kernels decode them with shifts, so no card needs FP8 arithmetic.
- `scales`: float32 `[rows / group_rows, num_groups]`, each less than `SCALE_LIMIT` in size.

Put in the place of a float16's, the bits of a code make `value / HALF_RATIO`, subnormals included. The two
codes that stand for NaN, which no quantizer writes, so become 480 and -480.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels import reference
from engine.kernels.integers import Tensors
from engine.kernels.operands import Routing
from engine.kernels.packing import pack_codes, unpack_codes

STRIP = 32
TILE_ROWS = 16
HALF_RATIO = 256
HALF_MASK = -0x4080
"""As an int16: the sign of a float16, the low four bits of its exponent, and the next three."""
SCALE_LIMIT = 128
"""Keeps every weight finite in float16. Real scales are about a million times smaller."""


@dataclass(frozen=True, kw_only=True)
class Fp8Layout:
    rows: int
    columns: int
    group_rows: int
    """How many rows share their scales: 1, or `TILE_ROWS` if that divides `rows`."""
    group_columns: int
    """A multiple of `STRIP`. The last group may be shorter."""

    @property
    def stored_columns(self) -> int:
        """Padded with zeros."""
        return self.columns + -self.columns % STRIP

    @property
    def num_groups(self) -> int:
        return -(-self.columns // self.group_columns)

    @property
    def codes_shape(self) -> tuple[int, int]:
        return self.rows, self.stored_columns // 2

    @property
    def scales_shape(self) -> tuple[int, int]:
        return self.rows // self.group_rows, self.num_groups


def pack_values(values: Tensor) -> Tensor:
    """Codes from a matrix of float8_e4m3fn."""
    codes, padding = values.view(torch.uint8), -values.shape[1] % STRIP
    return pack_codes(functional.pad(codes, (0, padding)) if padding else codes, 8)


def dequantize(layout: Fp8Layout, tensors: Tensors, rows: slice | Tensor = slice(None)) -> Tensor:
    """Some rows of the matrix, in float32."""
    halves = (unpack_codes(tensors["codes"][rows], 8) << 8 >> 1 & HALF_MASK).view(torch.float16)
    numbers = torch.arange(layout.rows, device=halves.device)[rows] if isinstance(rows, slice) else rows
    groups = torch.arange(0, layout.stored_columns, STRIP, device=halves.device) // layout.group_columns
    scales = tensors["scales"].index_select(0, numbers // layout.group_rows).index_select(1, groups)
    stored: Tensor = (halves.unflatten(1, (-1, STRIP)) * (scales * HALF_RATIO)[:, :, None]).flatten(1)
    return stored[:, : layout.columns].contiguous()


def linear(x: Tensor, layout: Fp8Layout, tensors: Tensors, exact: bool) -> Tensor:
    return reference.piecewise_linear(x, layout.rows, lambda rows: dequantize(layout, tensors, rows))


def grouped_linear(
    x: Tensor, layout: Fp8Layout, tensors: Tensors, slots: Tensor | None, routing: Routing, exact: bool
) -> Tensor:
    """Every tensor has a leading axis of slots."""
    return reference.slotwise_linear(
        x, layout.rows, tensors, slots, routing, lambda inputs, own: linear(inputs, layout, own, exact)
    )
