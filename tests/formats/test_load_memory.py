"""Loading takes the packed model and about a layer more; or less, by what goes to the host."""

import json
import weakref
from contextlib import ExitStack, closing

import pytest
import torch
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from engine.loading import dense
from engine.loading.core_plugin import create_host
from engine.loading.pipeline import load_model
from engine.loading.planner import draw_up
from engine.plugin import bit_fields, fp8
from engine_gguf import spec

LAYERS = 4
SIZES = {"hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": 1200}
MODELS = {
    "llama": {"intermediate_size": 1792},
    "mixtral": {"intermediate_size": 768, "num_local_experts": 4},
}


class LiveBytes(TorchDispatchMode):
    """Counts the memory of every tensor that an operation makes, until it is freed."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, operation, classes, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        # Neither makes memory, and both may give the host's.
        if not (operation.is_view or operation._schema.is_mutable) or "out" in (kwargs or {}):
            for storage in (each.untyped_storage() for each in tree_leaves(result) if torch.is_tensor(each)):
                if storage.device.type != "meta" and id(storage) not in self.live:
                    self.live[id(storage)] = storage.nbytes()
                    weakref.finalize(storage, self.live.pop, id(storage))
        self.peak = max(self.peak, sum(self.live.values()))
        return result


@pytest.mark.parametrize("offloaded_gib", [0, 1])
@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize(
    "quantization",
    [
        {"quant_method": "awq"},
        {"quant_method": "gptq", "desc_act": True, "bits": 3},
        {"quant_method": "aqlm", "num_codebooks": 2, "nbits_per_codebook": 8},
        {"quant_method": "gguf"},
        {"quant_method": "compressed-tensors"},
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
    ],
    ids=lambda entries: entries["quant_method"],
)
def test_peak_memory(family, quantization, offloaded_gib, device, tmp_path, monkeypatch):
    def plan(**options):
        return draw_up(create_host(), {"model": tmp_path, "device": device, **options})

    # These layers are some 60 times smaller than a real model's, and so are the pieces that are unpacked.
    monkeypatch.setitem(bit_fields._FIELDS_AT_ONCE, device, 1 << 15)
    monkeypatch.setitem(spec._REPACKED_BYTES, device, 1 << 14)
    monkeypatch.setattr(fp8, "_PIECE_VALUES", 1 << 15)
    monkeypatch.setattr(dense, "_CONVERTED_VALUES", 1 << 16)
    config = {"model_type": family, "num_hidden_layers": LAYERS, "quantization_config": quantization}
    (tmp_path / "config.json").write_text(json.dumps(config | SIZES | MODELS[family]))
    dummy = plan(load_format="dummy").checkpoint
    save_file(
        {name: dummy.read(name, torch.device("cpu")) for name in dummy.tensors},
        tmp_path / "model.safetensors",
    )

    blueprint = plan(cpu_offload_gb=offloaded_gib)
    with ExitStack() as stack, LiveBytes() as memory:
        store = blueprint.placement and stack.enter_context(closing(blueprint.placement.open_store()))
        load_model(blueprint, store)
    layer_bytes = blueprint.plan.formats[quantization["quant_method"]] / LAYERS
    # A CPU copies what it reads into huge pages, which shows only when little but the head stays.
    head_twice = 2 * blueprint.outline.sites[-1].nbytes if device == "cpu" and offloaded_gib else 0
    assert memory.peak >= blueprint.plan.weight_bytes - blueprint.plan.offloaded_bytes
    assert memory.peak - max(blueprint.plan.device_weight_bytes, head_twice) < layer_bytes
