"""Features that llama.cpp's converter has put in another order than Hugging Face's."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Swap(NamedTuple):
    """Past the first `kept`, a file's features form an array of this shape, whose middle axes are swapped.

    One size is -1, and follows from the others.
    """

    shape: tuple[int, int, int, int]
    kept: int = 0

    def fits(self, num_features: int) -> bool:
        return num_features > self.kept and (num_features - self.kept) % -math.prod(self.shape) == 0

    def undo(self, tensor: Tensor, axis: int) -> Tensor:
        kept, rest = tensor.tensor_split([self.kept], axis)
        restored = (
            torch.unflatten(rest, axis, self.shape).transpose(axis + 1, axis + 2).flatten(axis, axis + 3)
        )
        return torch.cat([kept, restored], axis) if self.kept else restored


def paired(num_heads: int) -> Swap:
    """In each head, the features that RoPE pairs are neighbours."""
    return Swap((num_heads, -1, 2, 1))


def tiled(num_groups: int, group_size: int, kept: int = 0) -> Swap:
    """Every group's first head, then every group's second, and so on."""
    return Swap((1, group_size, num_groups, -1), kept)
