"""Random tensors in ggml's types, each with the float32 matrix that the `gguf` package reads from it."""

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants

# Where a block has its float16 scales, if that is not in its first two bytes.
_SCALES_AT = {
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)),
    **dict.fromkeys(("Q3_K", "Q6_K", "TQ1_0", "TQ2_0"), (-2,)),
    "Q2_K": (80, 82),
}


def random_blocks(type_name, rows, columns, seed=0, spread=1):
    """uint8 `[rows, bytes]` and the matrix. Bits are random, but scales give outputs this spread."""
    kind, generator = GGMLQuantizationType[type_name], np.random.default_rng(seed)
    size, num_bytes = GGML_QUANT_SIZES[kind]
    blocks = generator.integers(256, size=(rows * columns // size, num_bytes), dtype=np.uint8)
    _set_scales(type_name, blocks, np.ones(len(blocks)), generator)
    gain = spread * columns**-0.5 / np.sqrt(np.square(quants.dequantize(blocks[:64], kind)).mean())
    signs = generator.choice([-1, 1], len(blocks))
    _set_scales(type_name, blocks, gain * signs * generator.uniform(0.5, 1.5, len(blocks)), generator)
    stored = blocks.reshape(rows, -1)
    return torch.from_numpy(stored), torch.from_numpy(quants.dequantize(stored, kind))


def _set_scales(type_name, blocks, scales, generator):
    if type_name == "MXFP4":
        blocks[:, 0] = np.log2(abs(scales)).round() + 128
    elif type_name == "NVFP4":
        blocks[:, :4] = quants.NVFP4.fp32_to_ue4m3(
            abs(scales)[:, None] * generator.uniform(1, 3, (len(blocks), 4))
        )
    elif type_name == "IQ1_M":
        nibbles = scales.astype(np.float16).view(np.uint16)[:, None] >> np.arange(0, 16, 4) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
    else:
        for index, at in enumerate(_SCALES_AT.get(type_name, (0,))):
            # An offset is some times its scale.
            values = scales * (generator.uniform(1, 3, len(blocks)) if index else 1)
            blocks[:, at : at + 2 or None] = values.astype(np.float16)[:, None].view(np.uint8)
