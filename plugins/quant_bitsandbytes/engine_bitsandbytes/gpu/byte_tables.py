"""A table of 16-bit floats, as the operands of instructions that pick bytes."""

import torch

from engine_bitsandbytes.tables import TABLES, QuantType


def byte_tables(quant_type: QuantType, dtype: torch.dtype) -> tuple[int, ...]:
    """Four words of the values' low bytes, then four of their high bytes."""
    values = torch.tensor(TABLES[quant_type], dtype=dtype, device="cpu")
    return tuple(values.view(torch.uint8).view(-1, 2).T.flatten().view(torch.uint32).tolist())
