"""Where weights live."""

import contextlib
import mmap
import sys

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20


def store_weight(*parts: Tensor) -> Tensor:
    """Always a copy: the source may map a file, which can be evicted or rewritten."""
    stored = _allocate(sum(part.nbytes for part in parts)).view(parts[0].dtype)
    shape = sum(map(len, parts)), *parts[0].shape[1:]
    return torch.cat([part.detach() for part in parts], out=stored.view(shape))


def _allocate(size: int) -> Tensor:
    """Bytes, on huge pages where they can be: a step reads each page once, so every page costs a TLB miss."""
    if sys.platform == "linux" and size >= _HUGE_PAGE:
        region = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        start = -torch.frombuffer(region, dtype=torch.uint8).data_ptr() % _HUGE_PAGE
        with contextlib.suppress(OSError):  # a kernel built without them
            region.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE)
        return torch.frombuffer(region, dtype=torch.uint8, offset=start, count=size)
    return torch.empty(size, dtype=torch.uint8, device="cpu")
