"""A mixture of experts: routing, and two grouped sites."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from engine.errors import CheckpointError
from engine.models.layers import MLPDesign
from engine.plugin import Batch, Dimension, ModelBuilder

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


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
        if not 1 <= top_k <= num_experts:
            raise CheckpointError(
                f"The config has num_experts_per_tok={top_k}. It should be from 1 to {num_experts}."
            )
        hidden_size, (gate, up, down) = expert.hidden_size, projections
        width = Dimension(f"{name}.experts", expert.width).each()
        self._router = builder.router(f"{name}.gate", num_experts, hidden_size)
        # transformers 5 can save all experts in two tensors.
        merged = f"{name}.experts.gate_up_proj", f"{name}.experts.down_proj"
        merged_gate_up, merged_down = merged if any(map(builder.has, merged)) else (None, None)
        site = partial(builder.experts, f"{name}.experts", num_experts, per_token=top_k)
        self._gate_up = site({gate: width, up: width}, hidden_size, merged=merged_gate_up)
        self._down = site({down: hidden_size}, width, merged=merged_down)
        self._top_k, self._renormalize, self._activation = top_k, renormalize, expert.activation

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        kernels = batch.kernels
        routing = kernels.route(self._router(x, batch), self._top_k, self._renormalize, batch.layout)
        routed = replace(batch, routing=routing)
        activated = kernels.gated_activation(self._gate_up(x, routed), self._activation)
        return batch.peers.sum(kernels.mix_experts(self._down(activated, routed), routing))
