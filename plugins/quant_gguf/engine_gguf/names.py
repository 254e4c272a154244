"""Which Hugging Face modules each of a file's tensors holds."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_TOP = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_ATTENTION = {
    "attn_norm": "input_layernorm",
    **{f"attn_{each}": f"self_attn.{each}_proj" for each in "qkv"},
    **{f"attn_{each}_norm": f"self_attn.{each}_norm" for each in "qk"},
    "attn_output": "self_attn.o_proj",
}
_MLP = {
    "ffn_norm": "post_attention_layernorm",
    **{f"ffn_{each}": f"mlp.{each}_proj" for each in ("gate", "up", "down")},
}
_GEMMA2_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_EXCEPTIONS = {
    "gemma2": _GEMMA2_NORMS,
    "gemma3": _GEMMA2_NORMS,
    "llama": {"ffn_gate_inp": "block_sparse_moe.gate"},
    "phi3": {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    "qwen3moe": {"ffn_gate_inp": "mlp.gate"},
}
_EXPERTS = {
    "llama": ("block_sparse_moe.experts", {"gate": "w1", "up": "w3", "down": "w2"}),
    "qwen3moe": ("mlp.experts", {each: f"{each}_proj" for each in ("gate", "up", "down")}),
}
_IN_LAYER = re.compile(r"blk\.(\d+)\.(.+)")
_OF_EXPERTS = re.compile(r"ffn_(gate_up|gate|up|down)(?:_exps|\.(\d+))")


class Piece(NamedTuple):
    """A module's share of a tensor."""

    module: str
    expert: int | None = None
    """Its place on the tensor's first axis."""
    start: int = 0
    stop: int = 1
    whole: int = 1
    """It has rows `start` to `stop`, in units of which the tensor has this many."""
    paired_heads: int = 0
    """If not 0, it has this many heads, in each of which the features that RoPE pairs are neighbours."""


class Counts(NamedTuple):
    heads: int
    kv_heads: int
    experts: int


class Names:
    def __init__(self, architecture: str, counts: Counts) -> None:
        self._architecture, self._counts = architecture, counts
        self._in_layer = _ATTENTION | _MLP | _EXCEPTIONS.get(architecture, {})

    def pieces(self, stem: str) -> list[Piece]:
        """For a tensor's name without its `.weight` or `.bias`. An unknown tensor has none."""
        if match := _IN_LAYER.fullmatch(stem):
            pieces = self._pieces_in_layer(match[2])
            return [piece._replace(module=f"model.layers.{match[1]}.{piece.module}") for piece in pieces]
        return [Piece(_TOP[stem])] if stem in _TOP else []

    def stem_of(self, module: str) -> str:
        """The usual name in a file, for telling users what is missing."""
        stems = list(_TOP)
        if match := re.match(r"model\.layers\.(\d+)\.", module):
            parts = *self._in_layer, "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"
            stems = [f"blk.{match[1]}.{part}" for part in parts]
        return next((stem for stem in stems if module in (each.module for each in self.pieces(stem))), module)

    def _pieces_in_layer(self, part: str) -> Iterator[Piece]:
        heads = {"attn_q": self._counts.heads, "attn_k": self._counts.kv_heads}
        paired = heads if self._architecture == "llama" else {}
        if part in self._in_layer:
            yield Piece(self._in_layer[part], paired_heads=paired.get(part, 0))
        elif part == "attn_qkv":
            heads, end = heads | {"attn_v": heads["attn_k"]}, 0
            for each, count in heads.items():
                end += count
                rows = end - count, end, sum(heads.values())
                yield Piece(self._in_layer[each], None, *rows, paired.get(each, 0))
        elif (match := _OF_EXPERTS.fullmatch(part)) and self._architecture in _EXPERTS:
            parent, projections = _EXPERTS[self._architecture]
            halves = [projections[each] for each in match[1].split("_")]
            experts = {None: match[2]} if match[2] else {each: each for each in range(self._counts.experts)}
            for place, expert in experts.items():
                for half, projection in enumerate(halves):
                    yield Piece(f"{parent}.{expert}.{projection}", place, half, half + 1, len(halves))
