"""Where weights live."""

import torch
from torch import Tensor

from engine.kernels.pages import HUGE_PAGE_BYTES, allocate_pages


def store_weight(*parts: Tensor) -> Tensor:
    """Always a copy: the source may map a file, which can be evicted or rewritten."""
    size, shape = sum(part.nbytes for part in parts), (sum(map(len, parts)), *parts[0].shape[1:])
    memory = (
        allocate_pages(size)
        if size >= HUGE_PAGE_BYTES
        else torch.empty(size, dtype=torch.uint8, device="cpu")
    )
    return torch.cat([part.detach() for part in parts], out=memory.view(parts[0].dtype).view(shape))
