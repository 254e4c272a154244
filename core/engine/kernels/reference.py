"""Every operation in plain torch: what the tests compare with, and what runs on a GPU without Triton."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.integers import IntLayout, Tensors
from engine.kernels.interface import Activation
from engine.kernels.layout import PagedCache, TokenLayout
from engine.kernels.operands import HeadNorms, Rotation, Routing
from engine.kernels.packing import dequantize
from engine.kernels.reference_delta_rule import delta_rule as delta_rule

__all__ = ["piecewise_linear", "slotwise_linear"]

# The multipliers of MurmurHash3's 32-bit finalizer, and 2^32 over the golden ratio.
MIX_FIRST, MIX_SECOND, TOKEN_STRIDE = 0x85EBCA6B, 0xC2B2AE35, 0x9E3779B9
LARGEST_UNIFORM = 1 - 2.0**-24
_WORD = 0xFFFFFFFF
_MAX_SCORES = 1 << 25
_MAX_DEQUANTIZED = 1 << 23


def store_weight(*parts: Tensor) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0].contiguous()


def linear(x: Tensor, weight: Tensor, exact: bool) -> Tensor:
    return functional.linear(x, weight.to(x.dtype))


def piecewise_linear(x: Tensor, num_rows: int, read_rows: Callable[[slice], Tensor]) -> Tensor:
    """`linear` with a packed matrix, of which only some rows are dequantized at a time."""
    step = max(1, _MAX_DEQUANTIZED // x.shape[1])
    pieces = (read_rows(slice(first, first + step)) for first in range(0, num_rows, step))
    return torch.cat([linear(x, piece, True) for piece in pieces], dim=1)


def int_linear(x: Tensor, layout: IntLayout, tensors: Tensors, exact: bool) -> Tensor:
    return piecewise_linear(x, layout.rows, lambda rows: dequantize(layout, tensors, rows))


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight, eps), total


def rms_norm_onto(x: Tensor, weight: Tensor, eps: float, residual: Tensor, scale: Tensor | None) -> Tensor:
    total = residual + rms_norm(x.float(), weight, eps)
    return (total if scale is None else total * scale).to(x.dtype)


def gated_activation(gate_up: Tensor, activation: Activation) -> Tensor:
    gate, up = gate_up.float().chunk(2, dim=-1)
    gate = functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh")
    return (gate * up).to(gate_up.dtype)


def sigmoid_gate(x: Tensor, gate: Tensor, base: Tensor | None) -> Tensor:
    gated = x * gate.flatten(1).float().sigmoid()
    return (gated if base is None else base + gated).to(x.dtype)


def route(logits: Tensor, top_k: int, renormalize: bool, layout: TokenLayout) -> Routing:
    ordered, experts = logits.float().sort(descending=True, stable=True)
    shares = (ordered[:, :top_k] if renormalize else ordered).softmax(1)[:, :top_k]
    is_padding = layout.sequences[:, None] < 0
    experts = experts[:, :top_k].masked_fill(is_padding, -1).int().contiguous()
    return Routing(experts, shares.masked_fill(is_padding, 0).contiguous(), logits.shape[1])


def slotwise_linear(
    x: Tensor,
    num_rows: int,
    tensors: Tensors,
    slots: Tensor | None,
    routing: Routing,
    multiply: Callable[[Tensor, Tensors], Tensor],
) -> Tensor:
    """`grouped_linear`, as one call of `multiply` for each slot in use, with its inputs and its tensors."""
    chosen = routing.experts.flatten()
    if slots is not None:
        chosen = slots[chosen].masked_fill(chosen < 0, -1)
    out = x.new_zeros(len(chosen), num_rows)
    for slot in chosen[chosen >= 0].unique().tolist():
        pairs = (chosen == slot).nonzero().flatten()
        own = {name: tensor[slot] for name, tensor in tensors.items()}
        out[pairs] = multiply(x[pairs // (len(chosen) // len(x))], own)
    return out


def grouped_linear(x: Tensor, weights: Tensor, slots: Tensor | None, routing: Routing, exact: bool) -> Tensor:
    def multiply(inputs: Tensor, own: Tensors) -> Tensor:
        return linear(inputs, own["weight"], exact)

    return slotwise_linear(x, weights.shape[1], {"weight": weights}, slots, routing, multiply)


def int_grouped_linear(
    x: Tensor, layout: IntLayout, tensors: Tensors, slots: Tensor | None, routing: Routing, exact: bool
) -> Tensor:
    def multiply(inputs: Tensor, own: Tensors) -> Tensor:
        return int_linear(inputs, layout, own, exact)

    return slotwise_linear(x, layout.rows, tensors, slots, routing, multiply)


def mix_experts(outputs: Tensor, routing: Routing, gains: Tensor | None = None) -> Tensor:
    by_token = outputs.view(*routing.shares.shape, -1)
    shares = routing.shares if gains is None else routing.shares * gains[routing.experts]
    return (by_token * shares[:, :, None]).sum(1).to(outputs.dtype)


def rope_and_cache(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    norms: HeadNorms | None,
    rotation: Rotation,
    cache: PagedCache,
    layout: TokenLayout,
) -> Tensor:
    weights = (norms.queries, norms.keys, norms.values) if norms else (None, None, None)

    def normalize(heads: Tensor, weight: Tensor | None) -> Tensor:
        wide = heads.float()
        return wide if norms is None or weight is None else rms_norm(wide, weight, norms.eps)

    turns = _find_turns(rotation, layout)
    if k is not None and v is not None:
        block_size, real = cache.keys.shape[2], (layout.sequences >= 0).nonzero().flatten()
        positions = layout.positions[real]
        blocks = cache.blocks[cache.table_starts[layout.sequences[real]] + positions // block_size]
        keys, values = _rotate(normalize(k, weights[1]), *turns), normalize(v, weights[2])
        for pool, rows in (cache.keys, keys), (cache.values, values):
            _as_indexable(pool)[blocks, :, positions % block_size] = _as_indexable(
                _narrow(rows[real], pool.dtype)
            )
    return _rotate(normalize(q, weights[0]), *turns).to(q.dtype)


def _narrow(x: Tensor, dtype: torch.dtype) -> Tensor:
    largest = torch.finfo(dtype).max
    return (x.clamp(-largest, largest) if dtype.itemsize == 1 else x).to(dtype)


def _as_indexable(x: Tensor) -> Tensor:
    """Not every version of torch indexes FP8 on every device."""
    return x.view(torch.uint8) if x.itemsize == 1 else x


def _find_turns(rotation: Rotation, layout: TokenLayout) -> tuple[Tensor, Tensor]:
    """The cosines and the sines, as `[tokens, 1, frequencies]`."""
    frequencies = rotation.frequencies
    if rotation.long_frequencies is not None:
        is_long = (layout.sequences >= 0) & (layout.sequence_lengths[layout.sequences] > rotation.long_after)
        frequencies = rotation.long_frequencies.where(is_long[:, None, None], frequencies)
    angles = layout.positions[:, None, None].float() * frequencies
    return angles.cos() * rotation.amplitude, angles.sin() * rotation.amplitude


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second, rest = heads.tensor_split([cos.shape[2], 2 * cos.shape[2]], dim=2)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=2)


def attention(
    q: Tensor,
    cache: PagedCache,
    layout: TokenLayout,
    scale: float,
    window: int | None,
    soft_cap: float | None,
) -> Tensor:
    out = torch.zeros_like(q)
    sequences, counts = layout.sequences.unique_consecutive(return_counts=True)
    positions, end = layout.positions.tolist(), 0
    for sequence, count in zip(sequences.tolist(), counts.tolist(), strict=True):
        end += count
        if sequence < 0:
            continue
        rows_at_once = max(1, _MAX_SCORES // (q.shape[1] * (positions[end - 1] + 1)))
        for row in range(end - count, end, rows_at_once):
            rows = slice(row, min(row + rows_at_once, end))
            out[rows] = _attend(q[rows], cache, sequence, positions[row], scale, window, soft_cap)
    return out.flatten(1)


def _attend(
    q: Tensor,
    cache: PagedCache,
    sequence: int,
    first_position: int,
    scale: float,
    window: int | None,
    soft_cap: float | None,
) -> Tensor:
    _, kv_heads, block_size, _ = cache.keys.shape
    end = first_position + len(q)
    window = window or end
    seen = torch.arange(max(0, first_position - window + 1), end, device=q.device)
    blocks = cache.blocks[cache.table_starts[sequence] + seen // block_size]
    k, v = (
        _as_indexable(pool)[blocks, :, seen % block_size].view(pool.dtype).to(q.dtype).transpose(0, 1)
        for pool in (cache.keys, cache.values)
    )

    # The query heads that share a KV head become extra rows, so that the keys are not repeated.
    rows = q.transpose(0, 1).reshape(kv_heads, -1, q.shape[2])
    distance = torch.arange(first_position, end, device=q.device)[:, None] - seen
    visible = ((distance >= 0) & (distance < window)).repeat(q.shape[1] // kv_heads, 1)
    if soft_cap is None:
        out = functional.scaled_dot_product_attention(rows[None], k[None], v[None], visible, scale=scale)
    else:
        scores = soft_cap * torch.tanh(rows.float() @ k.float().mT * (scale / soft_cap))
        out = scores.masked_fill(~visible, -torch.inf).softmax(-1).to(q.dtype) @ v
    return out.reshape(q.shape[1], len(q), -1).transpose(0, 1)


def mask_logits(logits: Tensor, masks: Tensor, mask_of: Tensor) -> None:
    bit_values = 1 << torch.arange(8, dtype=torch.uint8, device=logits.device)
    bits = masks.index_select(0, mask_of).view(torch.uint8)[:, :, None] & bit_values
    logits.masked_fill_(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)


def cutoffs(
    logits: Tensor, temperature: Tensor, min_p: Tensor, top_k: Tensor | None, top_p: Tensor | None
) -> Tensor:
    ordered = logits.sort(descending=True).values
    greedy = temperature == 0
    temperature = temperature.masked_fill(greedy, 1)
    cutoff = ordered[:, 0] + temperature * min_p.log()
    if top_k is not None:
        kth = ordered.gather(1, (top_k.long()[:, None] - 1).clamp(0, logits.shape[1] - 1))[:, 0]
        cutoff = torch.where(top_k > 0, cutoff.maximum(kth), cutoff)
    if top_p is not None:
        weights = ((ordered - ordered[:, :1]) / temperature[:, None]).exp() * (ordered >= cutoff[:, None])
        mass = weights.cumsum(1)
        last = (mass < top_p[:, None] * mass[:, -1:]).sum(1, keepdim=True).clamp(max=logits.shape[1] - 1)
        cutoff = torch.where(top_p < 1, cutoff.maximum(ordered.gather(1, last)[:, 0]), cutoff)
    return cutoff.masked_fill(greedy, -torch.inf)


def gumbel_noise(noise_keys: Tensor, vocab_size: int) -> Tensor:
    """`[rows, vocab_size]` of noise, a pure function of each row's key and the token id."""
    low, high = (noise_keys.long() & _WORD)[:, :, None].unbind(1)
    tokens = torch.arange(vocab_size, device=noise_keys.device)
    bits = _mix(_mix((tokens * TOKEN_STRIDE + low) & _WORD) ^ high)
    # Small uniforms give the large noise that decides a draw, and floats are finest near zero.
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=LARGEST_UNIFORM)
    return -(-(-uniform).log1p()).log()


def _mix(bits: Tensor) -> Tensor:
    bits = ((bits ^ (bits >> 16)) * MIX_FIRST) & _WORD
    bits = ((bits ^ (bits >> 13)) * MIX_SECOND) & _WORD
    return bits ^ (bits >> 16)


def draw(logits: Tensor, temperature: Tensor, cutoffs: Tensor, noise_keys: Tensor) -> Tensor:
    noisy = logits / temperature[:, None] + gumbel_noise(noise_keys, logits.shape[1])
    scores = torch.where(temperature[:, None] == 0, logits, noisy)
    tokens = scores.masked_fill(logits < cutoffs[:, None], -torch.inf).argmax(1)
    return tokens.masked_fill(~logits.amax(1).isfinite(), -1).int()
