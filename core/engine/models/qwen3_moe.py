"""Qwen3-MoE: Qwen3 with experts in some or all of its layers."""

from dataclasses import replace

from engine.models.experts import MixtureOfExperts
from engine.models.qwen3 import Qwen3
from engine.plugin import Apply


class Qwen3Moe(Qwen3):
    features = frozenset({"attention_bias", "sliding_window"})

    def make_mlp(self, block_name: str, layer: int) -> Apply:
        config = self.config
        if (
            not config.num_experts
            or layer in config.mlp_only_layers
            or (layer + 1) % config.decoder_sparse_step
        ):
            return super().make_mlp(block_name, layer)
        return MixtureOfExperts(
            self.builder,
            f"{block_name}.mlp",
            replace(self.mlp_design(), width=config.moe_intermediate_size),
            num_experts=config.num_experts,
            top_k=config.num_experts_per_tok,
            renormalize=config.norm_topk_prob,
        )
