"""Which Hugging Face modules each of a file's tensors holds."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from engine_gguf.orders import Swap, paired, tiled

_TOP = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_GEMMA4_TOP = {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_PROJECTIONS = {each: f"{each}_proj" for each in ("gate", "up", "down")}
_ATTENTION = {
    "attn_norm": "input_layernorm",
    **{f"attn_{each}": f"self_attn.{each}_proj" for each in "qkv"},
    **{f"attn_{each}_norm": f"self_attn.{each}_norm" for each in "qk"},
    "attn_output": "self_attn.o_proj",
}
_MLP = {
    "ffn_norm": "post_attention_layernorm",
    **{f"ffn_{each}": f"mlp.{name}" for each, name in _PROJECTIONS.items()},
}
_POST_ATTENTION_NORM = {"post_attention_norm": "post_attention_layernorm"}
_GEMMA2_NORMS = _POST_ATTENTION_NORM | {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GEMMA4 = _GEMMA2_NORMS | {
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "ffn_gate_inp": "router.proj",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    **{f"post_ffw_norm_{each}": f"post_feedforward_layernorm_{each}" for each in "12"},
}
_QWEN35_MOE = _POST_ATTENTION_NORM | {
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{each}_shexp": f"mlp.shared_expert.{name}" for each, name in _PROJECTIONS.items()},
}
_EXCEPTIONS = {
    "gemma2": _GEMMA2_NORMS,
    "gemma3": _GEMMA2_NORMS,
    "gemma4": _GEMMA4,
    "llama": {"ffn_gate_inp": "block_sparse_moe.gate"},
    "phi3": {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    "qwen3moe": {"ffn_gate_inp": "mlp.gate"},
    "qwen35": _POST_ATTENTION_NORM,
    "qwen35moe": _QWEN35_MOE,
}
_EXPERTS = {
    "gemma4": ("experts", _PROJECTIONS),
    "llama": ("block_sparse_moe.experts", {"gate": "w1", "up": "w3", "down": "w2"}),
    "qwen3moe": ("mlp.experts", _PROJECTIONS),
    "qwen35moe": ("mlp.experts", _PROJECTIONS),
}
# Whole names on both sides, since these are no module's weight.
_GEMMA4_VECTORS = {
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
}
_DELTA_NET_VECTORS = {"ssm_a": "linear_attn.A_log", "ssm_dt.bias": "linear_attn.dt_bias"}
# Files drop an axis of size 1 from these, and the number tells which.
_SQUEEZED = {"linear_attn.conv1d": 1, "mlp.shared_expert_gate": 0}
_IN_LAYER = re.compile(r"blk\.(\d{1,9})\.(.+)")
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
    row_order: Swap | None = None
    column_order: Swap | None = None

    def fits(self, rows: int, columns: int) -> bool:
        orders = (self.row_order, rows), (self.column_order, columns)
        return all(order is None or order.fits(count) for order, count in orders)

    @property
    def squeezed_axis(self) -> int | None:
        return next((axis for ending, axis in _SQUEEZED.items() if self.module.endswith(ending)), None)


class Names:
    def __init__(self, architecture: str, config: Mapping[str, Any]) -> None:
        """With the entries of the text model's Hugging Face config."""
        self._architecture, self._config = architecture, config
        self._top = _TOP | (_GEMMA4_TOP if architecture == "gemma4" else {})
        self._in_layer = _ATTENTION | _MLP | _EXCEPTIONS.get(architecture, {})
        self._by_layer = {int(layer): own for layer, own in (config.get("per_layer_config") or {}).items()}
        self._delta_nets = {
            layer for layer, kind in enumerate(config.get("layer_types") or ()) if kind == "linear_attention"
        }

    def pieces(self, stem: str) -> list[Piece]:
        """For a tensor's name without its `.weight` or `.bias`. An unknown tensor has none."""
        if match := _IN_LAYER.fullmatch(stem):
            pieces = self._pieces_in_layer(int(match[1]), match[2])
            return [piece._replace(module=f"model.layers.{match[1]}.{piece.module}") for piece in pieces]
        return [Piece(self._top[stem])] if stem in self._top else []

    def vector(self, name: str) -> Piece | None:
        """For a tensor that is no module's weight. In a module's place, the piece has its whole name."""
        match = _IN_LAYER.fullmatch(name)
        if not match or match[2] not in (vectors := self._vectors(int(match[1]))):
            return None
        order = self._value_order() if vectors is _DELTA_NET_VECTORS else None
        return Piece(f"model.layers.{match[1]}.{vectors[match[2]]}", row_order=order)

    def is_past_last_layer(self, name: str) -> bool:
        match = _IN_LAYER.fullmatch(name)
        return bool(match and int(match[1]) >= self._config["num_hidden_layers"])

    def name_in_file(self, name: str) -> str:
        """A Hugging Face tensor's usual one, for telling users what is missing."""
        (module, _, last), stems = name.rpartition("."), list(self._top)
        if match := re.fullmatch(r"model\.layers\.(\d+)\.(.+)", name):
            layer = int(match[1])
            if own := next((own for own, theirs in self._vectors(layer).items() if theirs == match[2]), None):
                return f"blk.{layer}.{own}"
            parts = *self._in_layer, *self._delta_net(layer), *(f"ffn_{each}_exps" for each in _PROJECTIONS)
            stems = [f"blk.{layer}.{part}" for part in parts]
        stem = next((stem for stem in stems if module in (each.module for each in self.pieces(stem))), module)
        return f"{stem}.{last}"

    def _vectors(self, layer: int) -> Mapping[str, str]:
        if layer in self._delta_nets:
            return _DELTA_NET_VECTORS
        return _GEMMA4_VECTORS if self._architecture == "gemma4" else {}

    def _pieces_in_layer(self, layer: int, part: str) -> Iterator[Piece]:
        config = {**self._config, **self._by_layer.get(layer, {})}
        q_heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        is_paired = self._architecture == "llama"
        orders = {"attn_q": paired(q_heads), "attn_k": paired(kv_heads)} if is_paired else {}
        if part in (delta_net := self._delta_net(layer)):
            yield from delta_net[part]
        elif part in self._in_layer:
            yield Piece(self._in_layer[part], row_order=orders.get(part))
        elif part == "attn_qkv":
            # Qwen3.5's q holds a gate too.
            q_heads *= 2 if self._architecture.startswith("qwen35") else 1
            sizes = {"attn_q": q_heads, "attn_k": kv_heads, "attn_v": kv_heads}
            pieces = (Piece(self._in_layer[each], row_order=orders.get(each)) for each in sizes)
            yield from _stacked(*zip(pieces, sizes.values(), strict=True))
        elif (match := _OF_EXPERTS.fullmatch(part)) and self._architecture in _EXPERTS:
            parent, projections = _EXPERTS[self._architecture]
            halves = [projections[each] for each in match[1].split("_")]
            count = config.get("num_local_experts") or config.get("num_experts") or 0
            experts = {None: match[2]} if match[2] else {each: each for each in range(count)}
            for place, expert in experts.items():
                yield from _stacked(*((Piece(f"{parent}.{expert}.{each}", place), 1) for each in halves))

    def _delta_net(self, layer: int) -> dict[str, list[Piece]]:
        if layer not in self._delta_nets:
            return {}
        config, order = self._config, self._value_order()
        qk_rows = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"]
        value_rows = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        qkv = Piece("linear_attn.in_proj_qkv", row_order=self._value_order(kept=qk_rows))
        z, b, a = (Piece(f"linear_attn.in_proj_{each}", row_order=order) for each in "zba")
        return {
            "attn_qkv": [qkv],
            "attn_gate": [z],
            "ssm_beta": [b],
            "ssm_alpha": [a],
            "attn_qkv_gate": _stacked((qkv, qk_rows + value_rows), (z, value_rows)),
            "ssm_beta_alpha": _stacked((b, 1), (a, 1)),
            "ssm_conv1d": [qkv._replace(module="linear_attn.conv1d")],
            "ssm_norm": [Piece("linear_attn.norm")],
            "ssm_out": [Piece("linear_attn.out_proj", column_order=order)],
        }

    def _value_order(self, kept: int = 0) -> Swap | None:
        """Hugging Face groups a DeltaNet's value heads by the key head that they share."""
        num_groups = self._config["linear_num_key_heads"]
        group_size = self._config["linear_num_value_heads"] // num_groups
        return tiled(num_groups, group_size, kept) if min(num_groups, group_size) > 1 else None


def _stacked(*parts: tuple[Piece, int]) -> list[Piece]:
    """Pieces that lie one below the other, each with its share of the rows."""
    pieces, end, whole = [], 0, sum(size for _, size in parts)
    for piece, size in parts:
        pieces.append(piece._replace(start=end, stop=(end := end + size), whole=whole))
    return pieces
