"""Rewrites a tiny model's config, and plans a model without loading it."""

import json

from engine.loading.core_plugin import create_host
from engine.loading.planner import draw_up


def rewrite_config(folder, change, filename="config.json"):
    config = json.loads((folder / filename).read_text())
    change(config)
    (folder / filename).write_text(json.dumps(config))


def plan_of(folder, **options):
    return draw_up(create_host(), {"model": folder, "device": "cpu", **options}).plan


def as_transformers_4(config):
    config["torch_dtype"] = config.pop("dtype")
    config = config.get("text_config", config)
    scaling = config.pop("rope_parameters")
    if "full_attention" in scaling:
        config["rope_local_base_freq"] = scaling["sliding_attention"]["rope_theta"]
        config["sliding_window_pattern"] = 3
        scaling = scaling["full_attention"]
    config.pop("layer_types", None)
    config |= {name: scaling.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in scaling}
    if (kind := scaling.pop("rope_type")) == "longrope":
        kind, _ = "su", scaling.pop("original_max_position_embeddings")
    config["rope_scaling"] = None if kind == "default" else scaling | {"type": kind}
    if config["model_type"] == "gemma":
        config |= {"hidden_act": "gelu", "hidden_activation": None}
    if config["model_type"] == "qwen3_moe" and "num_local_experts" in config:
        config["num_experts"] = config.pop("num_local_experts")
