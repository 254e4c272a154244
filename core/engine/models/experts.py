"""A mixture of experts: routing, and two grouped sites."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from engine.errors import CheckpointError
from engine.kernels import Routing
from engine.models.layers import MLPDesign
from engine.plugin import Batch, Dimension, ModelBuilder

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


class Experts:
    """The two grouped sites, for a routing that the caller makes."""

    def __init__(
        self,
        builder: ModelBuilder,
        name: str,
        expert: MLPDesign,
        *,
        num_experts: int,
        top_k: int,
        projections: tuple[str, str, str] = PROJECTIONS,
    ) -> None:
        hidden_size, (gate, up, down) = expert.hidden_size, projections
        width = Dimension(name, expert.width).each()
        # transformers 5 can save all experts in two tensors.
        merged = f"{name}.gate_up_proj", f"{name}.down_proj"
        merged_gate_up, merged_down = merged if any(map(builder.has, merged)) else (None, None)
        site = partial(builder.experts, name, num_experts, per_token=top_k)
        self._gate_up = site({gate: width, up: width}, hidden_size, merged=merged_gate_up)
        self._down = site({down: hidden_size}, width, merged=merged_down)
        self._activation = expert.activation

    def __call__(self, x: Tensor, routing: Routing, batch: Batch, gains: Tensor | None = None) -> Tensor:
        """This rank's part of the mixture, with each expert's output times its gain."""
        kernels, routed = batch.kernels, replace(batch, routing=routing)
        activated = kernels.gated_activation(self._gate_up(x, routed), self._activation)
        return kernels.mix_experts(self._down(activated, routed), routing, gains)


class MixtureOfExperts:
    def __init__(
        self,
        builder: ModelBuilder,
        name: str,
        expert: MLPDesign,
        *,
        num_experts: int,
        top_k: int,
        renormalize: bool,
        projections: tuple[str, str, str] = PROJECTIONS,
    ) -> None:
        check_top_k("num_experts_per_tok", top_k, num_experts)
        self._router = builder.router(f"{name}.gate", num_experts, expert.hidden_size)
        self._experts = Experts(
            builder, f"{name}.experts", expert, num_experts=num_experts, top_k=top_k, projections=projections
        )
        self._top_k, self._renormalize = top_k, renormalize

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return batch.peers.sum(self.own_part(x, batch))

    def own_part(self, x: Tensor, batch: Batch) -> Tensor:
        """This rank's, before the sum."""
        routing = batch.kernels.route(self._router(x, batch), self._top_k, self._renormalize, batch.layout)
        return self._experts(x, routing, batch)


def check_top_k(key: str, top_k: int, num_experts: int) -> None:
    if not 1 <= (top_k or 0) <= (num_experts or 0):
        raise CheckpointError(f"The config has {key}={top_k}. It should be from 1 to {num_experts}.")
