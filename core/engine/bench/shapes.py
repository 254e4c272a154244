"""The dimensions of published models, so that they can be measured without downloading them."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def _llama(
    layers: int, hidden: int, mlp: int, heads: int, kv_heads: int, vocab: int = 128256, tied: bool = False
) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "dtype": "bfloat16",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 8192,
        "rope_theta": 500000.0,
        "rms_norm_eps": 1e-5,
    }


SHAPES = {
    "smollm2-135m": _llama(30, 576, 1536, 9, 3, vocab=49152, tied=True),
    "llama-3.2-1b": _llama(16, 2048, 8192, 32, 8, tied=True),
    "llama-3.2-3b": _llama(28, 3072, 8192, 24, 8, tied=True),
    "llama-3-8b": _llama(32, 4096, 14336, 32, 8),
    "llama-3-70b": _llama(80, 8192, 28672, 64, 8),
}


@contextmanager
def model_for(name: str) -> Iterator[str]:
    """For a shape, a folder that holds its config; for any other name, that name."""
    if name.lower() not in SHAPES:
        yield name
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, name)
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(SHAPES[name.lower()]))
        yield str(folder)
