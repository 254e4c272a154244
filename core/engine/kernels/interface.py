"""The operations that every kernel set implements."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Literal, Protocol, cast

if TYPE_CHECKING:
    from torch import Tensor

    from engine.kernels.integers import IntLayout, Tensors
    from engine.kernels.layout import PagedCache, TokenLayout
    from engine.kernels.operands import HeadNorms, Rotation, Routing
    from engine.kernels.recurrence import DeltaRule, StateCache

Activation = Literal["silu", "gelu_tanh"]
_MODULES = {"torch": "reference", "triton": "gpu", "numba": "cpu"}


class Kernels(Protocol):
    """Activations are contiguous `[tokens, features]`: float32 on a CPU, the model's dtype on a GPU.

    Results are new tensors on the inputs' device, whatever torch's defaults are. Nothing waits for the device
    except the plain torch set, so the others can be captured in a CUDA graph.
    """

    def store_weight(self, *parts: Tensor) -> Tensor:
        """The parts joined along their first axis, contiguous, in the memory that `linear` reads best."""

    def linear(self, x: Tensor, weight: Tensor, exact: bool) -> Tensor:
        """`x @ weight.T`. On a CPU the weight may have 16 bits, and unless `exact`, `x` may be rounded."""

    def int_linear(self, x: Tensor, layout: IntLayout, tensors: Tensors, exact: bool) -> Tensor:
        """`linear` with grouped integers. On a CPU, unless `exact`, `x` may be rounded to 8 bits."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """The weight is float32."""

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """The norm of `x + residual`, and that sum."""

    def rms_norm_onto(
        self, x: Tensor, weight: Tensor, eps: float, residual: Tensor, scale: Tensor | None
    ) -> Tensor:
        """`residual` plus the norm of `x`, all times `scale`, which is one float32 if it is given."""

    def gated_activation(self, gate_up: Tensor, activation: Activation) -> Tensor:
        """`activation(gate) * up`, of the two halves of each row."""

    def sigmoid_gate(self, x: Tensor, gate: Tensor, base: Tensor | None) -> Tensor:
        """`x * sigmoid(gate)`, added to `base` if there is one.

        The gate is a view: `[tokens, 1]`, or `[tokens, heads, head size]` with one for each feature of `x`.
        """

    def route(self, logits: Tensor, top_k: int, renormalize: bool, layout: TokenLayout) -> Routing:
        """Each token's `top_k` largest `[tokens, experts]` logits, the lower expert first among equals.

        Shares are a float32 softmax over all experts or, with `renormalize`, over the chosen ones.
        Logits that are not finite still give distinct experts that exist.
        """

    def grouped_linear(
        self, x: Tensor, weights: Tensor, slots: Tensor | None, routing: Routing, exact: bool
    ) -> Tensor:
        """`linear` of each pair with its expert's matrix, as `[pairs, rows]`.

        `x` has a row for each token, or for each pair. Expert `e` is `weights[slots[e]]`, with int32 `slots`,
        or else `weights[e]`. A pair whose expert or slot is -1 gives zeros.
        """

    def int_grouped_linear(
        self,
        x: Tensor,
        layout: IntLayout,
        tensors: Tensors,
        slots: Tensor | None,
        routing: Routing,
        exact: bool,
    ) -> Tensor:
        """`grouped_linear` with grouped integers. Every tensor, `order` too, has a leading axis of slots."""

    def mix_experts(self, outputs: Tensor, routing: Routing, gains: Tensor | None = None) -> Tensor:
        """For each token, the float32 sum of its pairs' rows times their shares, and their experts' gains."""

    def rope_and_cache(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        norms: HeadNorms | None,
        rotation: Rotation,
        cache: PagedCache,
        layout: TokenLayout,
    ) -> Tensor:
        """Normalize all three, rotate q and k, cache k and v, and return q.

        Each is a `[tokens, heads, head size]` view in which only a head's features need be adjacent, and `v`
        may be `k`. A layer that reads what another has cached gives neither.
        """

    def attention(
        self,
        q: Tensor,
        cache: PagedCache,
        layout: TokenLayout,
        scale: float,
        window: int | None,
        soft_cap: float | None,
    ) -> Tensor:
        """Causal attention over the cache, as `[tokens, heads * head size]`.

        A window counts the current key, and blocks wholly before it are not read.
        Scaled scores become `soft_cap * tanh(score / soft_cap)`.
        """

    def delta_rule(
        self, qkvz: Tensor, ba: Tensor, rule: DeltaRule, cache: StateCache, layout: TokenLayout
    ) -> Tensor:
        """A Gated DeltaNet layer between its projections, as `[tokens, value heads * value size]`.

        q, k and v pass through a causal convolution and SiLU, and q and k are scaled to length 1.
        Neighbouring value heads share them. At each token a head's memory `S` decays by
        `exp(-exp(log_decay_rate) * softplus(a + step_bias))`, and gains `k (v - S'k)' * sigmoid(b)`. The
        result is the RMS norm of `S'q / sqrt(key size)`, times `silu(z)`, and zeros in padding rows.
        """

    def mask_logits(self, logits: Tensor, masks: Tensor, mask_of: Tensor) -> None:
        """In place, -inf for each token `t` whose bit `t % 32` is 0 in `masks[mask_of[row], t // 32]`.

        All are contiguous: the logits in float32, and the others in int32.
        """

    def cutoffs(
        self, logits: Tensor, temperature: Tensor, min_p: Tensor, top_k: Tensor | None, top_p: Tensor | None
    ) -> Tensor:
        """For each row of float32 logits, a bound that exactly the tokens that may be drawn reach.

        `min_p`, `top_k` and `top_p` apply in that order, each to what the last one left, and tokens that tie
        with the last one kept are kept. They are off at 0, 0 and 1, and on rows whose temperature is 0.
        """

    def draw(self, logits: Tensor, temperature: Tensor, cutoffs: Tensor, noise_keys: Tensor) -> Tensor:
        """One int32 token per row: the first maximum of `logit / temperature + noise` from the cutoff up.

        The noise is `reference.gumbel_noise` of the int32 `[rows, 2]` keys, and none at temperature 0.
        A row that holds NaN or +inf, or nothing but -inf, gives -1.
        """


def load_kernels(name: str) -> Kernels:
    """The kernel set called "triton", "numba" or "torch"."""
    return cast(Kernels, importlib.import_module(f"engine.kernels.{_MODULES[name]}"))
