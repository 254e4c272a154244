"""RMS norms, gated activations and gates."""

import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.gpu.launch import await_inputs, card_of, ceil_div, ceil_power_of_2
from engine.kernels.interface import Activation

_GATED_BLOCK = 1024


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _normalize(x, None, None, weight, eps)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x.new_empty(x.shape)
    return _normalize(x, residual.contiguous(), total, weight, eps), total


def rms_norm_onto(x: Tensor, weight: Tensor, eps: float, residual: Tensor, scale: Tensor | None) -> Tensor:
    return _normalize(x, None, None, weight, eps, residual.contiguous(), scale)


def gated_activation(gate_up: Tensor, activation: Activation) -> Tensor:
    rows, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty((rows, width))
    _gated_kernel[(rows * ceil_div(width, _GATED_BLOCK),)](
        gate_up.contiguous(), out, width, activation, _GATED_BLOCK, **card_of(out.device).options
    )
    return out


def sigmoid_gate(x: Tensor, gate: Tensor, base: Tensor | None) -> Tensor:
    rows, width = x.shape
    out = x.new_empty(x.shape)
    head_stride, head_size = (gate.stride(1), gate.shape[2]) if gate.ndim == 3 else (0, None)
    _sigmoid_gate_kernel[(rows, ceil_div(width, _GATED_BLOCK))](
        x.contiguous(),
        gate,
        None if base is None else base.contiguous(),
        out,
        gate.stride(0),
        WIDTH=width,
        HEAD_STRIDE=head_stride,
        HEAD_SIZE=head_size,
        BLOCK=_GATED_BLOCK,
        **card_of(out.device).options,
    )
    return out


def _normalize(
    x: Tensor,
    residual: Tensor | None,
    total: Tensor | None,
    weight: Tensor,
    eps: float,
    base: Tensor | None = None,
    scale: Tensor | None = None,
) -> Tensor:
    out = x.new_empty(x.shape)
    width = x.shape[-1]
    block = ceil_power_of_2(width)
    _norm_kernel[(x.numel() // width,)](
        x.contiguous(),
        residual,
        weight,
        out,
        total,
        base,
        scale,
        float(eps),
        WIDTH=width,
        BLOCK=block,
        num_warps=min(max(block // 512, 1), 16),
        **card_of(x.device).options,
    )
    return out


@triton.jit
def _norm_kernel(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    features = tl.arange(0, BLOCK)
    inside = features < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + features
    gain = tl.load(weight + features, inside)
    row = tl.load(x + offsets, inside, 0.0).to(tl.float32)
    if residual is not None:
        rounded = (row + tl.load(residual + offsets, inside, 0.0)).to(total.dtype.element_ty)
        tl.store(total + offsets, rounded, inside)
        row = rounded.to(tl.float32)
    result = row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * gain
    if base is not None:
        result += tl.load(base + offsets, inside)
    if scale is not None:
        result *= tl.load(scale)
    tl.store(out + offsets, result, inside)


@triton.jit
def _gated_kernel(
    gate_up: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    BLOCKS_PER_ROW: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // BLOCKS_PER_ROW).to(tl.int64)
    features = tl.program_id(0) % BLOCKS_PER_ROW * BLOCK + tl.arange(0, BLOCK)
    inside = features < WIDTH
    gate = tl.load(gate_up + 2 * row * WIDTH + features, inside).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * WIDTH + features, inside).to(tl.float32)
    if ACTIVATION == "silu":
        openness = tl.sigmoid(gate)
    else:
        tl.static_assert(ACTIVATION == "gelu_tanh")
        # (1 + tanh(u)) / 2 is sigmoid(2u), and the first constant is 2 * sqrt(2 / pi).
        openness = tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    tl.store(out + row * WIDTH + features, gate * openness * up, inside)


@triton.jit
def _sigmoid_gate_kernel(
    x: tl.tensor,
    gate: tl.tensor,
    base: tl.tensor,
    out: tl.tensor,
    row_stride: tl.tensor,
    WIDTH: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    row, features = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offsets, inside = row * WIDTH + features, features < WIDTH
    gate += row * row_stride
    if HEAD_SIZE is None:
        logits = tl.load(gate)
    else:
        logits = tl.load(gate + features // HEAD_SIZE * HEAD_STRIDE + features % HEAD_SIZE, inside)
    result = tl.load(x + offsets, inside).to(tl.float32) * tl.sigmoid(logits.to(tl.float32))
    if base is not None:
        result += tl.load(base + offsets, inside)
    tl.store(out + offsets, result, inside)
