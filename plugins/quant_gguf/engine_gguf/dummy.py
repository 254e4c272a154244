"""Random blocks, for measuring a model without its weights."""

import math
import re
from functools import cache

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from engine.plugin import Module, TensorInfo, UnsupportedError
from engine_gguf.block_types import BLOCK_TYPES, BlockType
from engine_gguf.part import Part

# As for dense weights: about the size of trained values, but the embedding decides the choice of experts.
_SPREAD, _ROUTED_EMBEDDING_GAIN = 0.017, 1000
_MIXES = {"Q4_K_M": "Q4_K", "Q5_K_M": "Q5_K"}
# For rows that are not whole blocks of 256.
_FALLBACKS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
# The first byte of a block's float16 scale, if it is not 0.
_SCALE_AT = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208, "TQ1_0": 52, "TQ2_0": 64}


def choose_type(file_type: str, module: Module, config: PreTrainedConfig) -> str:
    """One type for all, or a mix like `llama-quantize`'s, with Q6_K for the head and for some v and down."""
    file_type, config = file_type.upper(), config.get_text_config()
    if file_type not in (*_MIXES, *BLOCK_TYPES):
        raise UnsupportedError(
            f"There is no GGUF file_type {file_type!r}. Use one of {', '.join([*_MIXES, *BLOCK_TYPES])}."
        )
    name = _MIXES.get(file_type, file_type)
    if file_type in _MIXES and _gets_more_bits(module, config):
        name = "Q6_K"
    return _FALLBACKS.get(name, "IQ4_NL") if module.columns % BLOCK_TYPES[name].columns else name


def _gets_more_bits(module: Module, config: PreTrainedConfig) -> bool:
    if not (match := re.search(r"\.layers\.(\d+)\..*\.(v_proj|qkv_proj|down_proj|w2)$", module.name)):
        return module.kind == "head" or (module.kind == "embedding" and config.tie_word_embeddings)
    layer, layers = int(match[1]), config.num_hidden_layers
    return not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2


def invent(info: TensorInfo, type_name: str, config: PreTrainedConfig, generator: torch.Generator) -> Tensor:
    tensor, spread = (
        torch.empty(info.shape, dtype=info.dtype, device=generator.device),
        spread_of(info.name, config),
    )
    if type_name in BLOCK_TYPES:
        return set_scales(BLOCK_TYPES[type_name], tensor.random_(generator=generator), spread)
    return tensor.normal_(
        float(info.name.endswith(("norm.weight", "scale", "scalar"))), spread, generator=generator
    )


def spread_of(name: str, config: PreTrainedConfig) -> float:
    is_routed = any(
        getattr(config.get_text_config(), key, 0) for key in ("num_experts_per_tok", "top_k_experts")
    )
    return _SPREAD * (_ROUTED_EMBEDDING_GAIN if is_routed and "embed_tokens" in name else 1)


def set_scales(block_type: BlockType, noise: Tensor, spread: float) -> Tensor:
    """Turns random bytes into blocks whose weights have about this spread."""
    return _with_scale(block_type, noise, spread / _spread_at_one(block_type))


@cache
def _spread_at_one(block_type: BlockType) -> float:
    shape, generator = (64, block_type.stored_bytes), torch.Generator().manual_seed(0)
    noise = torch.randint(256, shape, generator=generator, dtype=torch.uint8, device="cpu")
    tensors = block_type.repack(_with_scale(block_type, noise, 1))
    return Part(block_type, len(noise), block_type.columns).dequantize(tensors).std().item()


def _with_scale(block_type: BlockType, noise: Tensor, scale: float) -> Tensor:
    blocks, name = noise.view(-1, block_type.stored_bytes), block_type.name
    bits = int(torch.tensor(scale, dtype=torch.float16, device="cpu").view(torch.int16))
    if name == "MXFP4":
        blocks[:, 0] = round(math.log2(scale)) + 128
    elif name == "NVFP4":
        blocks[:, :4] = min(max(8 * round(math.log2(scale)) + 64, 1), 126)
    elif name == "IQ1_M":
        for nibble in range(4):
            blocks[:, 49 + 2 * nibble].bitwise_and_(15).bitwise_or_((bits >> 4 * nibble & 15) << 4)
    else:
        has_offset = name in ("Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K")
        # Signs stay random, so that the weights have no mean.
        for at in range(first := _SCALE_AT.get(name, 0), first + 2 + 2 * has_offset, 2):
            blocks[:, at] = bits & 255
            blocks[:, at + 1].bitwise_and_(128).bitwise_or_(bits >> 8)
    return noise
