"""The dimensions of published models, so that they can be measured without downloading them."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from os.path import isdir
from pathlib import Path
from typing import Any

from engine.errors import EngineError


def _shape(
    model_type: str, layers: int, hidden: int, mlp: int, heads: int, kv_heads: int, **others: Any
) -> dict[str, Any]:
    return {
        "model_type": model_type,
        "dtype": "bfloat16",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        **others,
    }


_llama = partial(
    _shape, "llama", vocab_size=128256, max_position_embeddings=8192, rope_theta=500000.0, rms_norm_eps=1e-5
)
_qwen35 = partial(_shape, max_position_embeddings=262144, rope_theta=1e7)
_gemma4 = partial(_shape, "gemma4_text", final_logit_softcapping=30.0)
_large_gemma4 = partial(
    _gemma4,
    hidden_size_per_layer_input=0,
    attention_k_eq_v=True,
    sliding_window=1024,
    max_position_embeddings=262144,
)
# What is not given is transformers' default for the type.
SHAPES = {
    "smollm2-135m": _llama(30, 576, 1536, 9, 3, vocab_size=49152, tie_word_embeddings=True),
    "llama-3.2-1b": _llama(16, 2048, 8192, 32, 8, tie_word_embeddings=True),
    "llama-3.2-3b": _llama(28, 3072, 8192, 24, 8, tie_word_embeddings=True),
    "llama-3-8b": _llama(32, 4096, 14336, 32, 8),
    "llama-3-70b": _llama(80, 8192, 28672, 64, 8),
    "gemma-2b": _shape("gemma", 18, 2048, 16384, 8, 1),
    "gemma-2-9b": _shape("gemma2", 42, 3584, 14336, 16, 8),
    "gemma-3-27b": _shape(
        "gemma3_text",
        *(62, 5376, 21504, 32, 16),
        head_dim=128,
        query_pre_attn_scalar=168,
        sliding_window=1024,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
    ),
    "gemma-4-e4b": _gemma4(42, 2560, 10240, 8, 2, num_kv_shared_layers=18),
    "gemma-4-26b-a4b": _large_gemma4(
        *(30, 2816, 2112, 16, 8),
        num_global_key_value_heads=2,
        enable_moe_block=True,
        num_experts=128,
        top_k_experts=8,
        moe_intermediate_size=704,
    ),
    "gemma-4-31b": _large_gemma4(60, 5376, 21504, 32, 16, num_global_key_value_heads=4),
    "mixtral-8x7b": _shape("mixtral", 32, 4096, 14336, 32, 8, max_position_embeddings=32768),
    "phi-3-mini": _shape("phi3", 32, 3072, 8192, 32, 32, sliding_window=2047),
    "qwen2-72b": _shape("qwen2", 80, 8192, 29568, 64, 8, vocab_size=152064, rope_theta=1e6),
    "qwen3-30b-a3b": _shape(
        "qwen3_moe",
        *(48, 2048, 6144, 32, 4),
        head_dim=128,
        max_position_embeddings=40960,
        rope_theta=1e6,
        norm_topk_prob=True,
    ),
    "qwen3.5-27b": _qwen35("qwen3_5_text", 64, 5120, 17408, 24, 4, linear_num_value_heads=48),
    "qwen3.5-35b-a3b": _qwen35("qwen3_5_moe_text", 40, 2048, 512, 16, 2),
}


@contextmanager
def model_for(name: str) -> Iterator[str]:
    """For a shape, a folder that holds its config; for a folder or any other name, that name."""
    if name.lower() not in SHAPES or isdir(name):
        yield name
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, name)
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(SHAPES[name.lower()]))
        try:
            yield str(folder)
        except EngineError as error:
            error.args = (str(error).replace(str(folder), name),)
            raise
