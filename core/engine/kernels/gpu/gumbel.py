"""Drawing by the Gumbel trick: each chunk of a row names its best token, and the best of those wins."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels import reference
from engine.kernels.gpu.launch import ceil_div, ceil_power_of_2

_CHUNK = 2048
_MIX_FIRST = tl.constexpr(reference.MIX_FIRST)
_MIX_SECOND = tl.constexpr(reference.MIX_SECOND)
_TOKEN_STRIDE = tl.constexpr(reference.TOKEN_STRIDE)
_LARGEST_UNIFORM = tl.constexpr(reference.LARGEST_UNIFORM)
_AFTER_ALL_TOKENS = tl.constexpr(2**31 - 1)


def draw(logits: Tensor, temperature: Tensor, cutoffs: Tensor, noise_keys: Tensor) -> Tensor:
    rows, vocab_size = logits.shape
    chunks = ceil_div(vocab_size, _CHUNK)
    scores = logits.new_empty((rows, chunks))
    candidates = logits.new_empty((rows, chunks), dtype=torch.int32)
    tokens = logits.new_empty(rows, dtype=torch.int32)
    _nominate_kernel[(rows * chunks,)](
        logits.contiguous(),
        temperature.contiguous(),
        cutoffs.contiguous(),
        noise_keys.contiguous(),
        scores,
        candidates,
        VOCAB_SIZE=vocab_size,
        CHUNKS=chunks,
        CHUNK=_CHUNK,
        enable_fp_fusion=True,
    )
    _elect_kernel[(rows,)](
        scores, candidates, tokens, chunks, ceil_power_of_2(chunks), num_warps=1, enable_fp_fusion=True
    )
    return tokens


@triton.jit(do_not_specialize=["temperatures", "cutoffs", "noise_keys"])
def _nominate_kernel(
    logits: tl.tensor,
    temperatures: tl.tensor,
    cutoffs: tl.tensor,
    noise_keys: tl.tensor,
    best_scores: tl.tensor,
    candidates: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    CHUNKS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    row = (program // CHUNKS).to(tl.int64)
    tokens = program % CHUNKS * CHUNK + tl.arange(0, CHUNK)
    values = tl.load(logits + row * VOCAB_SIZE + tokens, tokens < VOCAB_SIZE, -float("inf"))
    temperature = tl.load(temperatures + row)
    scores = tl.where(values < tl.load(cutoffs + row), -float("inf"), values)
    if temperature != 0:
        noise = _gumbel_noise(tokens, tl.load(noise_keys + 2 * row), tl.load(noise_keys + 2 * row + 1))
        scores = scores / temperature + noise
    # NaN and +inf stand as token -1 with a score that nothing beats.
    is_sound = values < float("inf")
    best, token = _first_maximum(tl.where(is_sound, scores, float("inf")), tl.where(is_sound, tokens, -1))
    tl.store(best_scores + program, best)
    tl.store(candidates + program, token)


@triton.jit
def _elect_kernel(
    best_scores: tl.tensor, candidates: tl.tensor, out: tl.tensor, CHUNKS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, chunks = tl.program_id(0), tl.arange(0, BLOCK)
    scores = tl.load(best_scores + row * CHUNKS + chunks, chunks < CHUNKS, -float("inf"))
    best, token = _first_maximum(scores, tl.load(candidates + row * CHUNKS + chunks, chunks < CHUNKS, -1))
    tl.store(out + row, tl.where(best > -float("inf"), token, -1))


@triton.jit
def _first_maximum(scores: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    best = tl.max(scores)
    return best, tl.min(tl.where(scores == best, tokens, _AFTER_ALL_TOKENS))


@triton.jit
def _gumbel_noise(tokens: tl.tensor, low_key: tl.tensor, high_key: tl.tensor) -> tl.tensor:
    bits = _mix(_mix(tokens.to(tl.uint32) * _TOKEN_STRIDE + low_key.to(tl.uint32)) ^ high_key.to(tl.uint32))
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, _LARGEST_UNIFORM)
    # Kahan's -log1p(-uniform): the quotient undoes the rounding of `rest`. The interpreter has no log1p.
    rest = 1 - uniform
    return -tl.log(tl.where(rest == 1, uniform, tl.log(rest) * (uniform / (rest - 1))))


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * _MIX_FIRST
    bits = (bits ^ (bits >> 13)) * _MIX_SECOND
    return bits ^ (bits >> 16)
