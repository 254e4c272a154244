"""Tiny checkpoints in each format, packed by the format's makers."""

from engine.testing import random_model, write_sample
from tests.formats.makers import pack_aqlm, pack_awq, pack_gptq
from tests.support.families import family_config

PROJECTIONS = ("_proj", ".w1", ".w2", ".w3")


def is_projection(name):
    return name.endswith(PROJECTIONS) and "vision" not in name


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


SAMPLES = {"awq": awq_sample, "gptq": gptq_sample, "aqlm": aqlm_sample}
