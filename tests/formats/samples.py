"""Tiny checkpoints in each format, packed by the format's makers."""

from engine.testing import random_model, write_sample
from tests.formats.makers import pack_aqlm, pack_auto_round, pack_awq, pack_compressed, pack_gptq
from tests.support.families import family_config

PROJECTIONS = ("_proj", "_proj_qkv", "_proj_z", ".w1", ".w2", ".w3")
W4A16 = {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group", "group_size": 32}


def is_projection(name):
    return name.endswith(PROJECTIONS) and "vision" not in name and "visual" not in name


def model_of(family="llama", **sizes):
    """The makers need every size to be a multiple of 32."""
    experts = {"moe_intermediate_size": 64} if family == "qwen3_moe" else {}
    return random_model(family, **family_config(family, head_size=32) | experts | sizes)


def only(is_chosen, pack, *arguments, **options):
    return lambda name, matrix: pack(matrix, *arguments, **options) if is_chosen(name) else None


def awq_sample(folder, model=None, group_size=32, version="gemm", is_chosen=is_projection, **entries):
    config = {
        "quant_method": "awq",
        "bits": 4,
        "group_size": group_size,
        "version": version,
        "zero_point": True,
    }
    return write_sample(folder, only(is_chosen, pack_awq, group_size, version), config | entries, model)


def gptq_config(bits=4, group_size=32, desc_act=False, sym=False, version=1):
    precision = {"bits": bits, "group_size": group_size, "desc_act": desc_act, "sym": sym}
    return {"quant_method": "gptq", **precision, "checkpoint_format": "gptq" if version == 1 else "gptq_v2"}


def gptq_sample(folder, model=None, is_chosen=is_projection, **variant):
    return write_sample(folder, only(is_chosen, pack_gptq, **variant), gptq_config(**variant), model)


def aqlm_sample(
    folder, model=None, num_codebooks=2, bits=8, group_size=8, is_chosen=is_projection, **entries
):
    config = {
        "quant_method": "aqlm",
        "num_codebooks": num_codebooks,
        "nbits_per_codebook": bits,
        "in_group_size": group_size,
        "out_group_size": 1,
    }
    return write_sample(
        folder, only(is_chosen, pack_aqlm, num_codebooks, bits, group_size), config | entries, model
    )


def autoround_config(packing="auto_round:auto_gptq", bits=4, group_size=32, sym=True):
    precision = {"bits": bits, "group_size": group_size, "sym": sym, "data_type": "int"}
    return {"quant_method": "auto-round", "packing_format": packing, **precision}


def autoround_sample(folder, model=None, is_chosen=is_projection, **variant):
    return write_sample(
        folder, only(is_chosen, pack_auto_round, **variant), autoround_config(**variant), model
    )


def compressed_config(*groups, storage="pack-quantized"):
    """Each group is its targets and its `weights`."""
    entries = [
        {"targets": targets, "weights": weights, "input_activations": None} for targets, weights in groups
    ]
    return {
        "quant_method": "compressed-tensors",
        "format": storage,
        "config_groups": {f"group_{index}": each for index, each in enumerate(entries)},
        "ignore": ["lm_head"],
        "quantization_status": "compressed",
    }


def compressed_sample(folder, model=None, is_chosen=is_projection, storage="pack-quantized", weights=W4A16):
    config = compressed_config((["Linear"], weights), storage=storage)
    return write_sample(folder, only(is_chosen, pack_compressed, storage, **weights), config, model)


SAMPLES = {
    "awq": awq_sample,
    "gptq": gptq_sample,
    "aqlm": aqlm_sample,
    "autoround": autoround_sample,
    "compressed-tensors": compressed_sample,
}
