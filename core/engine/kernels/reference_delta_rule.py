"""The gated delta rule in plain torch, token by token."""

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.layout import TokenLayout
from engine.kernels.recurrence import L2_NORM_EPS, DeltaRule, StateCache


def delta_rule(qkvz: Tensor, ba: Tensor, rule: DeltaRule, cache: StateCache, layout: TokenLayout) -> Tensor:
    recent_inputs, memories = cache.tensors
    num_heads, _, value_size = memories.shape[1:]
    channels, taps = rule.convolution.shape
    qkv, z = qkvz.float().split([channels, num_heads * value_size], 1)
    b, a = ba.float().chunk(2, 1)
    decays = (-rule.log_decay_rates.exp() * functional.softplus(a + rule.step_biases)).exp()
    read = z.new_zeros(len(z), num_heads, value_size)
    for first, count, source, target in cache.runs.tolist():
        if not count:
            continue
        rows = slice(first, first + count)
        recent, memory = (
            each[source] if source >= 0 else torch.zeros_like(each[0]) for each in cache.tensors
        )
        inputs = torch.cat([recent, qkv[rows]])
        mixed = functional.silu((inputs.unfold(0, taps, 1) * rule.convolution).sum(2))
        read[rows], memories[target] = _scan(mixed, decays[rows], b[rows].sigmoid(), memory)
        recent_inputs[target] = inputs[count:]
    normed = functional.rms_norm(read, (value_size,), rule.norm, rule.eps)
    return (normed.flatten(1) * functional.silu(z)).to(qkvz.dtype)


def _scan(qkv: Tensor, decays: Tensor, rates: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
    num_heads, key_size, value_size = memory.shape
    qk = qkv[:, : -num_heads * value_size].unflatten(1, (2, -1, key_size))
    qk = qk * (qk.square().sum(3, keepdim=True) + L2_NORM_EPS).rsqrt()
    qk = qk.repeat_interleave(num_heads // qk.shape[2], 2)
    values = qkv[:, -num_heads * value_size :].unflatten(1, (num_heads, value_size))
    read = []
    for (q, k), v, decay, rate in zip(qk[..., None], values, decays, rates, strict=True):
        memory = memory * decay[:, None, None]
        memory = memory + k * (rate[:, None] * (v - (k * memory).sum(1)))[:, None]
        read.append((q * memory).sum(1) * key_size**-0.5)
    return torch.stack(read), memory
