"""bitsandbytes' own quantizer, and tiny checkpoints that it packs."""

import sys
from functools import cache

import pytest
import torch

from engine.testing import Packed, write_sample


@cache
def bitsandbytes():
    # On some processors, importing it would fetch a kernel from the hub if it could import `kernels`.
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "kernels", None)
        return pytest.importorskip("bitsandbytes", reason="pip install --no-deps -r tests/formats/makers.txt")


def pack_bitsandbytes(matrix, quant_type="nf4", double_quant=True, block_size=64, storage=torch.uint8):
    functional = bitsandbytes().functional
    codes, state = functional.quantize_4bit(
        matrix,
        blocksize=block_size,
        compress_statistics=double_quant,
        quant_type=quant_type,
        quant_storage=storage,
    )
    tensors = {f"weight.{name}": tensor.clone() for name, tensor in state.as_dict(packed=True).items()}
    # As one row, because its CPU library takes each row to start with a block.
    state.dtype, state.shape = torch.float32, torch.Size([1, matrix.numel()])
    return Packed({"weight": codes, **tensors}, functional.dequantize_4bit(codes, state).view(matrix.shape))


def bitsandbytes_sample(folder, model=None, is_chosen=None, **variant):
    def pack(name, matrix):
        chosen = is_chosen(name) if is_chosen else name.endswith(("_proj", ".w1", ".w2", ".w3"))
        return pack_bitsandbytes(matrix, **variant) if chosen and "vision" not in name else None

    config = {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "load_in_8bit": False,
        "bnb_4bit_quant_type": variant.get("quant_type", "nf4"),
        "bnb_4bit_use_double_quant": variant.get("double_quant", True),
        "llm_int8_skip_modules": None,
    }
    return write_sample(folder, pack, config, model)
