"""Mixtral: Mistral with experts in every layer."""

from engine.models.decoder import Decoder
from engine.models.experts import PROJECTIONS, MixtureOfExperts
from engine.plugin import Apply

_PUBLISHED_PROJECTIONS = ("w1", "w3", "w2")


class Mixtral(Decoder):
    features = frozenset({"sliding_window"})

    def make_mlp(self, block_name: str, layer: int) -> Apply:
        # transformers 5 renamed the module and its projections, and saves under either set of names.
        has = self.builder.has
        name = f"{block_name}.mlp" if has(f"{block_name}.mlp") else f"{block_name}.block_sparse_moe"
        is_renamed = any(has(f"{name}.experts.0.{projection}") for projection in PROJECTIONS)
        return MixtureOfExperts(
            self.builder,
            name,
            self.mlp_design(),
            num_experts=self.config.num_local_experts,
            top_k=self.config.num_experts_per_tok,
            renormalize=True,
            projections=PROJECTIONS if is_renamed else _PUBLISHED_PROJECTIONS,
        )
