"""Llama 1 to 3, and the many models that share its layout."""

from transformers import PreTrainedConfig

from engine.models.decoder import Decoder, PreNormBlock
from engine.models.layers import Attention, GatedMLP, RMSNorm
from engine.models.rope import Rope
from engine.plugin import ModelBuilder


def build(config: PreTrainedConfig, builder: ModelBuilder) -> Decoder:
    rope = Rope(builder, config, config.head_dim)
    hidden_size, eps = config.hidden_size, config.rms_norm_eps

    def make_block(name: str) -> PreNormBlock:
        return PreNormBlock(
            RMSNorm(builder, f"{name}.input_layernorm", hidden_size, eps),
            Attention(
                builder,
                f"{name}.self_attn",
                rope,
                hidden_size=hidden_size,
                num_heads=config.num_attention_heads,
                num_kv_heads=config.num_key_value_heads,
                head_size=config.head_dim,
                bias=config.attention_bias,
            ),
            RMSNorm(builder, f"{name}.post_attention_layernorm", hidden_size, eps),
            GatedMLP(
                builder,
                f"{name}.mlp",
                hidden_size=hidden_size,
                width=config.intermediate_size,
                activation=config.hidden_act,
                bias=config.mlp_bias,
            ),
        )

    return Decoder(builder, config, make_block, rope.max_positions)
