"""The grids. They are constants of the kernels, of at most 52 KB, so no weight holds a copy."""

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
