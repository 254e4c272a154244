"""The sizes of a published model, for the kernels' benchmarks."""

from dataclasses import dataclass

from transformers import AutoConfig

from engine.bench.shapes import SHAPES


@dataclass(frozen=True)
class Model:
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    mlp: int
    vocab_size: int
    experts: int
    top_k: int
    has_head_norms: bool
    has_output_norms: bool
    soft_cap: float | None

    @classmethod
    def named(cls, name: str) -> "Model":
        """One of `engine.bench.shapes.SHAPES`."""
        config = AutoConfig.for_model(**SHAPES[name])
        return cls(
            hidden=config.hidden_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_size=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
            mlp=getattr(config, "moe_intermediate_size", config.intermediate_size),
            vocab_size=config.vocab_size,
            experts=getattr(config, "num_local_experts", 0),
            top_k=getattr(config, "num_experts_per_tok", 0),
            has_head_norms=config.model_type.startswith(("qwen3", "gemma3")),
            has_output_norms=config.model_type.startswith(("gemma2", "gemma3")),
            soft_cap=getattr(config, "attn_logit_softcapping", None),
        )

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        stack = (self.experts,) if self.experts else ()
        return {
            "qkv": (self.qkv, self.hidden),
            "o": (self.hidden, self.heads * self.head_size),
            **({"router": (self.experts, self.hidden)} if self.experts else {}),
            "gate_up": (*stack, 2 * self.mlp, self.hidden),
            "down": (*stack, self.hidden, self.mlp),
            "head": (self.vocab_size, self.hidden),
        }

    @property
    def qkv(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_size

    @property
    def linears(self) -> list[tuple[int, ...]]:
        """Those of a layer, with one expert as its MLP."""
        return [self.shapes[name][-2:] for name in ("qkv", "o", "gate_up", "down")]
