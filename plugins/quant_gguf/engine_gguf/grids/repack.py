"""From ggml's blocks to the layout of `layout.py`."""

import torch
from torch import Tensor

from engine_gguf.bit_planes import gather, spread
from engine_gguf.grids.layout import SCHEMES


def repack(type_name: str, stored: Tensor) -> dict[str, Tensor]:
    """`stored` is uint8, with a row of blocks for each row of the matrix."""
    size = SCHEMES[type_name].block_bytes
    if type_name == "IQ1_M":
        # Its scale is dealt out over the top nibbles of the last four words.
        fields = stored.unflatten(1, (-1, size))
        scales = gather(fields[..., -7::2] >> 4, 4, 1)
    elif type_name == "TQ1_0":
        trits, scales = stored.unflatten(1, (-1, size + 2)).split([size, 2], -1)
        fields = _index_trits(trits)
    else:
        scales, fields = stored.unflatten(1, (-1, size + 2)).split([2, size], -1)
    scales = scales.flatten(1).clone(memory_format=torch.contiguous_format)
    return {"fields": fields.contiguous(), "scales": scales.view(torch.float16)}


def _index_trits(packed: Tensor) -> Tensor:
    """A byte is a fraction of 256 in base three. Each stretch of them gives its first digits first."""
    powers = 3 ** torch.arange(8, dtype=torch.int16, device=packed.device)
    stretches = zip(packed.split([32, 16, 4], -1), (5, 5, 4), strict=True)
    digits = [
        ((part[..., None, :] * powers[:count, None] & 255) * 3 >> 8).flatten(-2) for part, count in stretches
    ]
    indices = (torch.cat(digits, -1).unflatten(-1, (-1, 8)) * powers).sum(-1, dtype=torch.int16)
    high_bits = spread((indices >> 8).byte(), 1, 1).unflatten(-1, (-1, 8))[..., :5].flatten(-2)
    return torch.cat([indices.byte(), gather(high_bits, 1, 1)], -1)
