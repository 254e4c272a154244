"""Qwen3.5: linear attention in most layers, and gated attention in the others."""

from dataclasses import replace

from engine.errors import UnsupportedError
from engine.models.attention import AttentionDesign
from engine.models.decoder import Decoder
from engine.models.delta_net import DeltaNetDesign, GatedDeltaNet
from engine.models.features import is_full_attention
from engine.models.layers import RMSNorm
from engine.plugin import Apply


class Qwen35(Decoder):
    features = frozenset({"attention_bias", "layer_types", "partial_rotary_factor"})

    def make_norm(self, name: str, size: int) -> RMSNorm:
        return RMSNorm(self.builder, name, size, self.config.rms_norm_eps, plus=1.0)

    def make_attention(self, block_name: str, layer: int) -> Apply:
        if is_full_attention(self.config, layer, other_type="linear_attention"):
            return super().make_attention(block_name, layer)
        return GatedDeltaNet(self.builder, f"{block_name}.linear_attn", self.delta_net_design())

    def attention_design(self, layer: int) -> AttentionDesign:
        return replace(super().attention_design(layer), make_head_norm=self.make_norm, gated=True)

    def delta_net_design(self) -> DeltaNetDesign:
        config = self.config
        if self.activation() != "silu":
            raise UnsupportedError(
                f"hidden_act {config.hidden_act!r} is not supported with linear attention; only silu is."
            )
        return DeltaNetDesign(
            hidden_size=self.hidden_size,
            num_key_heads=config.linear_num_key_heads,
            num_value_heads=config.linear_num_value_heads,
            key_size=config.linear_key_head_dim,
            value_size=config.linear_value_head_dim,
            num_taps=config.linear_conv_kernel_dim,
            eps=config.rms_norm_eps,
        )
