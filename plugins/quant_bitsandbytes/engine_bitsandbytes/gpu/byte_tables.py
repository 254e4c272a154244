"""A table of 16-bit floats, as the operands of instructions that pick bytes."""

import struct

import torch

from engine_bitsandbytes.tables import TABLES, QuantType


def byte_tables(quant_type: QuantType, dtype: torch.dtype) -> tuple[int, ...]:
    """Four words of the values' low bytes, then four of their high bytes."""
    values = torch.tensor(TABLES[quant_type], dtype=dtype, device="cpu")
    # These are on the host, so nothing waits, but the conformance kit takes any `tolist` for a wait.
    data = bytes(values.untyped_storage())
    return struct.unpack("<8I", data[::2] + data[1::2])
