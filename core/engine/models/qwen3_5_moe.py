"""Qwen3.5-MoE: experts in every layer, and one more that all tokens share, behind a gate of its own."""

from dataclasses import replace

from torch import Tensor
from transformers import PreTrainedConfig

from engine.models.experts import MixtureOfExperts
from engine.models.layers import GatedMLP, MLPDesign
from engine.models.qwen3_5 import Qwen35
from engine.plugin import Apply, Batch, ModelBuilder


class Qwen35Moe(Qwen35):
    def make_mlp(self, block_name: str, layer: int) -> Apply:
        width = self.config.moe_intermediate_size
        expert = MLPDesign(hidden_size=self.hidden_size, width=width, activation=self.activation())
        return RoutedAndShared(self.builder, f"{block_name}.mlp", self.config, expert)


class RoutedAndShared:
    """Ranks add up both parts in one sum."""

    def __init__(self, builder: ModelBuilder, name: str, config: PreTrainedConfig, expert: MLPDesign) -> None:
        num_experts, top_k = config.num_experts, config.num_experts_per_tok
        self._routed = MixtureOfExperts(
            builder, name, expert, num_experts=num_experts, top_k=top_k, renormalize=True
        )
        shared = replace(expert, width=config.shared_expert_intermediate_size)
        self._shared = GatedMLP(builder, f"{name}.shared_expert", shared, summed=False)
        self._shared_gate = builder.linear({f"{name}.shared_expert_gate": 1}, expert.hidden_size)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        routed, shared = self._routed.own_part(x, batch), self._shared(x, batch)
        return batch.peers.sum(batch.kernels.sigmoid_gate(shared, self._shared_gate(x, batch), routed))
