"""What only some Gemma 4 models have: the small ones an input for each layer, and one of them experts."""

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from engine.errors import UnsupportedError
from engine.kernels import Activation
from engine.models.experts import Experts, check_top_k
from engine.models.gemma import embedding_scale
from engine.models.layers import MLPDesign, RMSNorm, chained
from engine.plugin import Apply, Batch, ModelBuilder


class PerLayerInputs:
    """Every layer's input side by side: a second embedding, mixed with a projection of the first."""

    def __init__(self, builder: ModelBuilder, body_name: str, config: PreTrainedConfig) -> None:
        if (num_rows := config.vocab_size_per_layer_input) < config.vocab_size:
            raise UnsupportedError(
                f"The config has vocab_size_per_layer_input={num_rows}, which leaves out some of its "
                f"{config.vocab_size} tokens. Resize both embeddings alike."
            )
        self._size, hidden_size = config.hidden_size_per_layer_input, config.hidden_size
        self.width: int = config.num_hidden_layers * self._size
        self._embedding = builder.embedding(f"{body_name}.embed_tokens_per_layer", num_rows, self.width)
        self._embedding_scale = embedding_scale(self._size, builder.dtype)
        self._projection = builder.linear(
            {f"{body_name}.per_layer_model_projection": self.width}, hidden_size
        )
        # The projection is to be divided by the root of its columns, which to a norm is a larger epsilon.
        eps = config.rms_norm_eps * hidden_size
        self._norm = RMSNorm(builder, f"{body_name}.per_layer_projection_norm", self._size, eps)
        self._scale = builder.constant(torch.tensor([0.5**0.5], dtype=torch.float32))

    def __call__(self, token_ids: Tensor, embedded: Tensor, batch: Batch) -> Tensor:
        looked_up = (self._embedding(token_ids, batch) * self._embedding_scale).view(-1, self._size)
        projected = self._projection(embedded, batch).reshape(-1, self._size)
        return self._norm.onto(looked_up, projected, batch, self._scale.value).view(-1, self.width)


class PerLayerUpdate:
    """A narrow MLP, in which the layer's own input takes the place of the up projection."""

    def __init__(
        self, builder: ModelBuilder, name: str, config: PreTrainedConfig, layer: int, activation: Activation
    ) -> None:
        size, hidden_size = config.hidden_size_per_layer_input, config.hidden_size
        self._gate = builder.linear({f"{name}.per_layer_input_gate": size}, hidden_size)
        self._down = builder.linear({f"{name}.per_layer_projection": hidden_size}, size)
        self.norm = RMSNorm(builder, f"{name}.post_per_layer_input_norm", hidden_size, config.rms_norm_eps)
        self._own, self._activation = slice(layer * size, (layer + 1) * size), activation

    def __call__(self, hidden: Tensor, inputs: Tensor, batch: Batch) -> Tensor:
        gate_up = torch.cat([self._gate(hidden, batch), inputs[:, self._own]], 1)
        return self._down(batch.kernels.gated_activation(gate_up, self._activation), batch)


class ExpertsBesideMLP:
    """The sum of both, each between norms of its own. The router has one too."""

    def __init__(
        self, builder: ModelBuilder, name: str, config: PreTrainedConfig, mlp: Apply, activation: Activation
    ) -> None:
        def norm(part: str) -> RMSNorm:
            return RMSNorm(builder, f"{name}.{part}", hidden_size, self._eps)

        hidden_size, num_experts = config.hidden_size, config.num_experts
        self._top_k, self._eps = config.top_k_experts, config.rms_norm_eps
        check_top_k("top_k_experts", self._top_k, num_experts)
        self._mlp = chained(mlp, norm("post_feedforward_layernorm_1"))
        self._router_gains = builder.vector(f"{name}.router.scale", hidden_size, times=hidden_size**-0.5)
        self._router = builder.router(f"{name}.router.proj", num_experts, hidden_size)
        self._expert_gains = builder.vector(f"{name}.router.per_expert_scale", num_experts)
        expert = MLPDesign(hidden_size=hidden_size, width=config.moe_intermediate_size, activation=activation)
        # Some quantizers put them one level further down.
        experts = f"{name}.moe.experts" if builder.has(f"{name}.moe") else f"{name}.experts"
        self._experts = Experts(builder, experts, expert, num_experts=num_experts, top_k=self._top_k)
        self._before, self._after = norm("pre_feedforward_layernorm_2"), norm("post_feedforward_layernorm_2")

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        kernels, dense = batch.kernels, self._mlp(hidden, batch)
        logits = self._router(kernels.rms_norm(hidden, self._router_gains.value, self._eps), batch)
        routing = kernels.route(logits, self._top_k, True, batch.layout)
        mixed = self._experts(self._before(hidden, batch), routing, batch, self._expert_gains.value)
        return self._after.onto(dense, batch.peers.sum(mixed), batch)
