"""Constants of the kernels, of at most 52 KB. They are made once for each device, and never freed."""

from functools import cache

import numpy as np
import torch
from gguf import quants
from torch import Tensor


@cache
def grid_on(device: torch.device, name: str) -> Tensor:
    """int8 `[entries, 4 or 8]`."""
    if name == "TQ1_0":
        entries = np.arange(3**8)[:, None] // 3 ** np.arange(8) % 3 - 1
    else:
        ggml_type = getattr(quants, name)
        ggml_type.init_grid()
        entries = ggml_type.grid.reshape(ggml_type.grid_shape)
    return torch.tensor(entries, dtype=torch.int8, device=device)


@cache
def signs_on(device: torch.device, width: int) -> Tensor:
    """The eight float32 signs that each field of this width stands for."""
    bits = np.arange(2**width)[:, None] >> np.arange(8) & 1
    if width == 7:
        bits[:, 7] = bits.sum(1) % 2
    return torch.tensor(1 - 2 * bits, dtype=torch.float32, device=device)
