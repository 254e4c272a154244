"""Qwen3.5-MoE: experts in every layer, and one more that all tokens share, behind a gate of its own."""

from torch import Tensor
from transformers import PreTrainedConfig

from engine.models.experts import Experts, check_top_k
from engine.models.layers import MLPDesign
from engine.models.qwen3_5 import Qwen35
from engine.plugin import Apply, Batch, Dimension, ModelBuilder


class Qwen35Moe(Qwen35):
    def make_mlp(self, block_name: str, layer: int) -> Apply:
        width = self.config.moe_intermediate_size
        expert = MLPDesign(hidden_size=self.hidden_size, width=width, activation=self.activation())
        return RoutedAndShared(self.builder, f"{block_name}.mlp", self.config, expert)


class RoutedAndShared:
    """Ranks add up both parts in one sum."""

    def __init__(self, builder: ModelBuilder, name: str, config: PreTrainedConfig, expert: MLPDesign) -> None:
        hidden_size, num_experts, top_k = expert.hidden_size, config.num_experts, config.num_experts_per_tok
        check_top_k("num_experts_per_tok", top_k, num_experts)
        self._router = builder.router(f"{name}.gate", num_experts, hidden_size)
        self._experts = Experts(builder, f"{name}.experts", expert, num_experts=num_experts, top_k=top_k)
        shared = f"{name}.shared_expert"
        width = Dimension(shared, config.shared_expert_intermediate_size).each()
        self._gate_up = builder.linear(
            {f"{shared}.gate_proj": width, f"{shared}.up_proj": width}, hidden_size
        )
        self._down = builder.linear({f"{shared}.down_proj": hidden_size}, width, summed=False)
        self._shared_gate = builder.linear({f"{name}.shared_expert_gate": 1}, hidden_size)
        self._top_k, self._activation = top_k, expert.activation

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        kernels = batch.kernels
        routed = self._experts(
            x, kernels.route(self._router(x, batch), self._top_k, True, batch.layout), batch
        )
        shared = self._down(kernels.gated_activation(self._gate_up(x, batch), self._activation), batch)
        return batch.peers.sum(kernels.sigmoid_gate(shared, self._shared_gate(x, batch), routed))
