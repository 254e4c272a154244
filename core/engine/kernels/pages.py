"""Host memory for weights, straight from the system."""

import contextlib
import mmap
import sys

import torch
from torch import Tensor

__all__ = ["allocate_pages"]

HUGE_PAGE_BYTES = 2 << 20


def allocate_pages(size: int) -> Tensor:
    """Bytes that share no page with others. A step reads each page once, so huge ones save TLB misses."""
    if sys.platform != "linux":
        return torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8)
    spare = HUGE_PAGE_BYTES if size >= HUGE_PAGE_BYTES else 0
    region = mmap.mmap(-1, size + spare, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    start = -torch.frombuffer(region, dtype=torch.uint8).data_ptr() % (spare or 1)
    with contextlib.suppress(OSError):  # a kernel built without them
        region.madvise(mmap.MADV_HUGEPAGE, start, size - size % HUGE_PAGE_BYTES)
    return torch.frombuffer(region, dtype=torch.uint8, offset=start, count=size)
