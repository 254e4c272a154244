"""A real illegal memory access on a GPU."""

import torch
import triton
import triton.language as tl


@triton.jit
def _write(pointer, offset):
    tl.store(pointer + offset, 1.0)


def write_far_away(device):
    _write[(1,)](torch.zeros(1, device=device), 1 << 42)
