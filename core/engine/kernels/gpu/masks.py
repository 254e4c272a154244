"""Rules out tokens by their bits in a mask. It only writes, so allowed tokens cost no traffic."""

import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.gpu.launch import ceil_div

_CHUNK = 2048


def mask_logits(logits: Tensor, masks: Tensor, mask_of: Tensor) -> None:
    rows, vocab_size = logits.shape
    assert logits.is_contiguous() and masks.is_contiguous() and mask_of.is_contiguous()
    chunks = ceil_div(vocab_size, _CHUNK)
    _mask_kernel[(rows * chunks,)](
        logits, masks, mask_of, VOCAB_SIZE=vocab_size, WORDS=masks.shape[1], CHUNKS=chunks, CHUNK=_CHUNK
    )


@triton.jit
def _mask_kernel(
    logits: tl.tensor,
    masks: tl.tensor,
    mask_of: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    WORDS: tl.constexpr,
    CHUNKS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    row = (program // CHUNKS).to(tl.int64)
    tokens = program % CHUNKS * CHUNK + tl.arange(0, CHUNK)
    mask = masks + tl.load(mask_of + row).to(tl.int64) * WORDS
    words = tl.load(mask + tokens // 32, tokens < VOCAB_SIZE, -1)
    tl.store(logits + row * VOCAB_SIZE + tokens, -float("inf"), ((words >> (tokens % 32)) & 1) == 0)
