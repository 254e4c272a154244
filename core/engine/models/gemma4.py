"""Gemma 4: wider heads in the global layers, layers that share a cache, inputs for each layer, experts."""

from dataclasses import dataclass, replace

from torch import Tensor
from transformers import PreTrainedConfig

from engine.errors import CheckpointError
from engine.kernels import Activation
from engine.models.attention import Attention, AttentionDesign
from engine.models.features import activation_named
from engine.models.gemma import Gemma
from engine.models.gemma4_layers import ExpertsBesideMLP, PerLayerInputs, PerLayerUpdate
from engine.models.layers import GatedMLP, RMSNorm, capped, chained
from engine.plugin import Apply, Batch, ModelBuilder, Slot, State


@dataclass(frozen=True)
class SandwichBlock:
    """Its state is the hidden state, and then every layer's own input if the model has those."""

    before_attention: RMSNorm
    attention: Apply
    after_attention: RMSNorm
    feedforward: Apply
    """With its norms before."""
    after_feedforward: RMSNorm
    per_layer_update: PerLayerUpdate | None
    scalar: Slot[Tensor]

    def __call__(self, state: State, batch: Batch) -> State:
        hidden, *inputs = state
        attended = self.attention(self.before_attention(hidden, batch), batch)
        hidden = self.after_attention.onto(hidden, attended, batch)
        update, norm = self.feedforward(hidden, batch), self.after_feedforward
        if per_layer := self.per_layer_update:
            hidden = norm.onto(hidden, update, batch)
            update, norm = per_layer(hidden, inputs[0], batch), per_layer.norm
        return norm.onto(hidden, update, batch, self.scalar.value), *inputs


class Gemma4(Gemma):
    """The "unified" models are the same, but their configs say nothing of experts or per-layer inputs."""

    features = frozenset(
        {
            "attention_bias",
            "partial_rotary_factor",
            "sliding_window",
            "layer_types",
            "per_layer_config",
            "num_kv_shared_layers",
            "final_logit_softcapping",
        }
    )

    def __init__(self, config: PreTrainedConfig, builder: ModelBuilder) -> None:
        self._inputs: PerLayerInputs | None = None
        self._kv_sources: dict[str, Attention] = {}
        """The last layer of each type that has keys and values of its own."""
        super().__init__(config, builder)
        self.state_widths = (self.hidden_size, self._inputs.width) if self._inputs else (self.hidden_size,)

    def enter(self, token_ids: Tensor, batch: Batch) -> State:
        embedded = self.embed(token_ids, batch)
        return (embedded, self._inputs(token_ids, embedded, batch)) if self._inputs else (embedded,)

    def leave(self, state: State, batch: Batch) -> Tensor:
        return self.norm(state[0], batch)

    def logits(self, hidden: Tensor, batch: Batch) -> Tensor:
        return capped(super().logits(hidden, batch), self.config.final_logit_softcapping)

    def declare_inputs(self) -> None:
        if getattr(self.config, "hidden_size_per_layer_input", 0):
            self._inputs = PerLayerInputs(self.builder, self.body_name, self.config)

    def make_block(self, name: str, layer: int) -> SandwichBlock:
        def norm(part: str) -> RMSNorm:
            return self.make_norm(f"{name}.{part}_layernorm", self.hidden_size)

        builder = self.builder
        return SandwichBlock(
            norm("input"),
            self.make_attention(name, layer),
            norm("post_attention"),
            self.make_mlp(name, layer),
            norm("post_feedforward"),
            PerLayerUpdate(builder, name, self.config, layer, self.activation()) if self._inputs else None,
            builder.vector(f"{name}.layer_scalar", 1),
        )

    def make_norm(self, name: str, size: int) -> RMSNorm:
        return RMSNorm(self.builder, name, size, self.config.rms_norm_eps)

    def make_attention(self, block_name: str, layer: int) -> Apply:
        name, design = f"{block_name}.self_attn", self.attention_design(layer)
        attention = Attention(self.builder, name, design)
        if design.kv_source is None:
            self._kv_sources[self.config.layer_types[layer]] = attention
        else:
            # Published checkpoints have these too.
            for unused in ("k_proj", "v_proj", "k_norm"):
                self.builder.skip(f"{name}.{unused}", quietly=True)
        return attention

    def make_mlp(self, block_name: str, layer: int) -> Apply:
        config, design = self.config, self.mlp_design()
        if config.use_double_wide_mlp and self._shares_kv(layer):
            design = replace(design, width=2 * design.width)
        norm = self.make_norm(f"{block_name}.pre_feedforward_layernorm", self.hidden_size)
        mlp = chained(norm, GatedMLP(self.builder, f"{block_name}.mlp", design))
        if not getattr(config, "enable_moe_block", False):
            return mlp
        return ExpertsBesideMLP(self.builder, block_name, config, mlp, design.activation)

    def attention_design(self, layer: int) -> AttentionDesign:
        design, layer_type = super().attention_design(layer), self.config.layer_types[layer]
        if self._shares_kv(layer) and layer_type not in self._kv_sources:
            raise CheckpointError(
                f"With num_kv_shared_layers={self.config.num_kv_shared_layers}, no earlier {layer_type} "
                f"layer has keys for layer {layer}. Check that config and weights belong together."
            )
        return replace(
            design,
            scale=1.0,
            make_head_norm=self.make_norm,
            normalizes_values=True,
            values_from_keys=self.config.attention_k_eq_v and layer_type == "full_attention",
            kv_source=self._kv_sources[layer_type] if self._shares_kv(layer) else None,
        )

    def activation(self) -> Activation:
        return activation_named("hidden_activation", self.config.hidden_activation)

    def _shares_kv(self, layer: int) -> bool:
        return bool(layer >= self.config.num_hidden_layers - self.config.num_kv_shared_layers)
