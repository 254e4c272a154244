"""The gated delta rule in plain torch, a tile of rows at a time. `gpu/delta_tiles.py` derives the method."""

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.layout import LONG_TILE_TOKENS, TokenLayout
from engine.kernels.recurrence import L2_NORM_EPS, DeltaRule, DeltaSizes, StateCache


def delta_rule(qkvz: Tensor, ba: Tensor, rule: DeltaRule, cache: StateCache, layout: TokenLayout) -> Tensor:
    sizes, (recent_inputs, memories) = DeltaSizes.of(rule, cache), cache.tensors
    qkv, z = qkvz.float().tensor_split([sizes.channels], 1)
    b, a = ba.float().chunk(2, 1)
    rates, log_decays = b.sigmoid(), -rule.log_decay_rates.exp() * functional.softplus(a + rule.step_biases)
    out = torch.zeros_like(z)
    for first, count, source, target in cache.runs.tolist():
        if not count:
            continue
        recent, memory = (
            each[source] if source >= 0 else torch.zeros_like(each[0]) for each in cache.tensors
        )
        for start in range(first, first + count, LONG_TILE_TOKENS):
            rows = slice(start, min(start + LONG_TILE_TOKENS, first + count))
            inputs = torch.cat([recent, qkv[rows]])
            mixed = functional.silu((inputs.unfold(0, sizes.taps, 1) * rule.convolution).sum(2))
            read, memory = _scan_tile(*_split_heads(mixed, sizes), rates[rows].T, log_decays[rows].T, memory)
            normed = functional.rms_norm(read, (sizes.value_size,), rule.norm, rule.eps)
            out[rows] = normed.transpose(0, 1).flatten(1) * functional.silu(z[rows])
            recent = inputs[len(mixed) :]
        recent_inputs[target], memories[target] = recent, memory
    return out.to(qkvz.dtype)


def _split_heads(qkv: Tensor, sizes: DeltaSizes) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v as `[value heads, tokens, size]`."""
    qk, v = qkv.tensor_split([2 * sizes.key_heads * sizes.key_size], 1)
    qk = qk.unflatten(1, (-1, sizes.key_size)).transpose(0, 1)
    qk = qk * (qk.square().sum(2, keepdim=True) + L2_NORM_EPS).rsqrt()
    q, k = qk.repeat_interleave(sizes.value_heads // sizes.key_heads, 0).chunk(2)
    return q * sizes.key_size**-0.5, k, v.unflatten(1, (-1, sizes.value_size)).transpose(0, 1)


def _scan_tile(
    q: Tensor, k: Tensor, v: Tensor, rates: Tensor, log_decays: Tensor, memory: Tensor
) -> tuple[Tensor, Tensor]:
    # After a strong decay, the differences of float32 sums would be too coarse for the weak ones.
    sums = log_decays.double().cumsum(1)[..., None]
    from_start, between = sums.exp().float(), (sums - sums.mT).exp().tril().float()
    system, errors = rates[..., None] * between * (k @ k.mT), rates[..., None] * (v - from_start * k @ memory)
    updates = torch.linalg.solve_triangular(system, errors, upper=False, unitriangular=True)
    read = from_start * q @ memory + between * (q @ k.mT) @ updates
    return read, from_start[:, -1:] * memory + between[:, -1:] * k.mT @ updates
