"""What the GPU benchmarks share: the sizes of published models, and timing by replaying a CUDA graph."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import torch
from torch import Tensor

from engine.bench.shapes import SHAPES

# An H100's.
BYTES_PER_US, FLOPS_PER_US = 3.1e6, 8e8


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
        from transformers import AutoConfig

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
            "qkv": ((self.heads + 2 * self.kv_heads) * self.head_size, self.hidden),
            "o": (self.hidden, self.heads * self.head_size),
            **({"router": (self.experts, self.hidden)} if self.experts else {}),
            "gate_up": (*stack, 2 * self.mlp, self.hidden),
            "down": (*stack, self.hidden, self.mlp),
            "head": (self.vocab_size, self.hidden),
        }


def microseconds(calls: Sequence[Callable[[], object]], replays: int = 9) -> float:
    """The time of one of these calls."""
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(capture_stream()):
        torch.cuda.synchronize()
        graph.capture_begin()
        for call in calls:
            call()
        graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    milliseconds: list[float] = [start.elapsed_time(end) for start, end in pairwise(events)]
    return statistics.median(milliseconds) * 1000 / len(calls)


@cache
def capture_stream() -> torch.cuda.Stream:
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        # cuBLAS allocates a workspace on a stream's first call.
        randn(64, 64) @ randn(64, 64)
    return stream


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")
