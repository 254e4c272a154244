"""A real illegal memory access on a GPU."""

import time

import torch
import triton
import triton.language as tl

from engine.parallel import service


@triton.jit
def _write(pointer, offset: tl.int64):
    tl.store(pointer + offset, 1.0)


def write_far_away(device):
    """It comes after a collective is queued, and is reported late, so NCCL's watchdog meets it first."""
    describe = service._portable
    service._portable = lambda error: time.sleep(1) or describe(error)
    near = torch.zeros(1, device=device)
    _write[(1,)](near, 0)  # compiles it
    torch.cuda._sleep(10**8)
    _write[(1,)](near, 1 << 42)
