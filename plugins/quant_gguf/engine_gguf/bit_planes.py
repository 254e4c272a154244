"""Fields of a few bits, which ggml and our layouts both deal out over stretches of bytes."""

import torch
from torch import Tensor


def spread(packed: Tensor, bits: int, stretch: int) -> Tensor:
    """A byte for each field. Each `stretch` of bytes gives its lowest fields first, then its next ones."""
    stretches = torch.unflatten(packed.contiguous(), -1, (-1, stretch))
    return torch.cat(
        [(stretches >> shift).bitwise_and_(2**bits - 1) for shift in range(0, 8, bits)], -1
    ).flatten(-2)


def gather(fields: Tensor, bits: int, stretch: int) -> Tensor:
    """The inverse of `spread`. The fields must have no higher bits."""
    lowest, *others = torch.unflatten(fields, -1, (-1, 8 // bits, stretch)).unbind(-2)
    for place, other in enumerate(others, 1):
        lowest = lowest.add(other, alpha=1 << place * bits)
    return lowest.flatten(-2)


def transpose(values: Tensor, height: int, width: int) -> Tensor:
    """Reads each `height * width` values of the last axis as a matrix, and writes it by columns."""
    return torch.unflatten(values, -1, (-1, height, width)).mT.flatten(-3)


def interleave(values: Tensor) -> Tensor:
    """`transpose(values, 2, 8)` of bytes, as int16. On a CPU this is ten times as fast."""
    halves = torch.unflatten(values.view(torch.int64), -1, (-1, 2)).unbind(-1)
    low, high = (
        half.clone(memory_format=torch.contiguous_format).view(torch.uint8).short() for half in halves
    )
    return low.add_(high, alpha=256)
