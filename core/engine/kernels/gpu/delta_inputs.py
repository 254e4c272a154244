"""How the kernels of the gated delta rule read their inputs. `sizes` is a `DeltaSizes` of constants."""

import triton
import triton.language as tl

from engine.kernels import layout, recurrence

SHORT_RUN_TOKENS = tl.constexpr(layout.SHORT_RUN_TOKENS)
RUN_FIELDS = tl.constexpr(recurrence.RUN_FIELDS)
_L2_NORM_EPS = tl.constexpr(recurrence.L2_NORM_EPS)


@triton.jit
def read_run(runs: tl.tensor, sequence: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    fields = runs + sequence * RUN_FIELDS
    first_row, source, target = tl.load(fields), tl.load(fields + 2), tl.load(fields + 3)
    return first_row.to(tl.int64), tl.load(fields + 1), source.to(tl.int64), target.to(tl.int64)


@triton.jit
def locate_head(head: tl.tensor, sizes: tl.tuple) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The first channels of a value head's q, k and v."""
    KEYS: tl.constexpr = sizes.key_heads * sizes.key_size
    q = head // (sizes.value_heads // sizes.key_heads) * sizes.key_size
    return q, q + KEYS, 2 * KEYS + head * sizes.value_size


@triton.jit
def locate_memory(
    memories: tl.tensor,
    slot: tl.tensor,
    head: tl.tensor,
    features: tl.tensor,
    columns: tl.tensor,
    sizes: tl.tuple,
) -> tl.tensor:
    first = memories + (slot * sizes.value_heads + head) * (sizes.key_size * sizes.value_size)
    return first + (features * sizes.value_size + columns)


@triton.jit
def load_inputs(
    run_inputs: tl.tensor,
    recent_inputs: tl.tensor,
    source: tl.tensor,
    tokens: tl.tensor,
    channels: tl.tensor,
    mask: tl.tensor,
    sizes: tl.tuple,
    REACHES_BACK: tl.constexpr,
) -> tl.tensor:
    """What enters the convolution. Tokens count from the run's start, and negative ones are in its state."""
    x = tl.load(run_inputs + tl.cast(tokens, tl.int64) * sizes.width + channels, mask & (tokens >= 0), 0.0)
    x = x.to(tl.float32)
    if REACHES_BACK:
        end = recent_inputs + (source + 1) * ((sizes.taps - 1) * sizes.channels)
        x += tl.load(end + tokens * sizes.channels + channels, mask & (tokens < 0) & (source >= 0), 0.0)
    return x


@triton.jit
def load_tap(
    weights: tl.tensor, back: tl.constexpr, channels: tl.tensor, inside: tl.tensor, sizes: tl.tuple
) -> tl.tensor:
    """The weights for the input so many tokens back."""
    return tl.load(weights + channels * sizes.taps + (sizes.taps - 1 - back), inside, 0.0)


@triton.jit
def convolve_earlier(
    run_inputs: tl.tensor,
    recent_inputs: tl.tensor,
    source: tl.tensor,
    weights: tl.tensor,
    tokens: tl.tensor,
    is_live: tl.tensor,
    channels: tl.tensor,
    inside: tl.tensor,
    sizes: tl.tuple,
    REACHES_BACK: tl.constexpr,
) -> tl.tensor:
    """All of the convolution but the tokens' own inputs. What is not live, or not inside, gives zeros."""
    sums, mask = 0.0, is_live & inside
    for back in tl.static_range(1, sizes.taps):
        x = load_inputs(run_inputs, recent_inputs, source, tokens - back, channels, mask, sizes, REACHES_BACK)
        sums += x * load_tap(weights, back, channels, inside, sizes)
    return sums


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@triton.jit
def to_unit_length(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, len(x.shape) - 1, keep_dims=True) + _L2_NORM_EPS)


@triton.jit
def load_gates(
    ba: tl.tensor,
    decay_rate: tl.tensor,
    step_bias: tl.tensor,
    rows: tl.tensor,
    is_live: tl.tensor,
    head: tl.tensor,
    sizes: tl.tuple,
) -> tuple[tl.tensor, tl.tensor]:
    """The share of its error that a head learns at each row, and the logarithm of its decay; or zeros."""
    own = ba + rows * (2 * sizes.value_heads) + head
    b = tl.load(own, is_live, 0.0).to(tl.float32)
    a = tl.load(own + sizes.value_heads, is_live, 0.0).to(tl.float32) + step_bias
    # The second term is what rounding the sum lost, which is all there is to the slowest decays.
    small = tl.exp(-tl.abs(a))
    rounded = 1 + small
    softplus = tl.maximum(a, 0.0) + tl.log(rounded) + (small - (rounded - 1)) / rounded
    return tl.where(is_live, tl.sigmoid(b), 0.0), tl.where(is_live, -decay_rate * softplus, 0.0)
