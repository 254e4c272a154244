"""A tiny model of any family in any format, packed by the format's makers, with a peft adapter for it."""

import copy
from dataclasses import replace
from functools import cache, partial

import torch

from engine.testing import Packed, random_model, write_sample
from engine.testing.samples import load_reference
from tests.formats.samples import aqlm_sample, awq_sample, gptq_sample, is_projection, model_of
from tests.gguf_files.converting import convert, sample_of, save_for_converter
from tests.gguf_files.writing import gguf_sample
from tests.lora.helpers import tuned
from tests.support.families import FAMILIES, as_published


def rounded_sample(folder, model):
    def pack(name, matrix):
        scales, zeros = matrix.abs().amax(1) / 127, torch.zeros(len(matrix), dtype=torch.int32)
        rounded = torch.fake_quantize_per_channel_affine(matrix, scales, zeros, 0, -127, 127)
        # A weight halfway between two codes may go either way, so none is stored there.
        return Packed({"weight": matrix.lerp(rounded, 0.01)}, rounded) if is_projection(name) else None

    return replace(write_sample(folder, pack, model=model), options={"quantization": "rounded"})


PACKERS = {
    "dense": lambda folder, model: write_sample(folder, lambda name, matrix: None, model=model),
    "awq": awq_sample,
    "gptq": partial(gptq_sample, desc_act=True),
    "aqlm": aqlm_sample,
    "gguf": lambda folder, model: gguf_sample(folder, ("Q8_0", "Q4_0", "Q5_1"), model),
    "rounded": rounded_sample,
}
# Those that `gguf_sample` can write. The others go through llama.cpp's converter.
PLAIN_CONFIGS = {
    "llama": {"head_dim": 32},
    "mixtral": {"head_dim": 32, "num_local_experts": 5, "num_experts_per_tok": 2},
}


def routed_to(top_k, model):
    changed = copy.deepcopy(model)
    for module in changed.modules():
        if hasattr(module, "top_k"):
            module.top_k = top_k
    return changed


class Samples:
    def __init__(self, folders):
        self._folders = folders
        self.get, self._convert_all = cache(self._make), cache(self._convert_all)

    def _make(self, format_name, family):
        """The sample, its reference, and the adapter."""
        folder = self._folders.mktemp(f"{format_name}-{family}")
        if family in PLAIN_CONFIGS:
            sample = PACKERS[format_name](folder, random_model(family, **PLAIN_CONFIGS[family]))
        elif format_name == "gguf":
            source = self._convert_all()[family]
            # The converter files Mistral under Llama, and keeps only Gemma's text model.
            options = {"hf_overrides": {"model_type": family}} if family == "mistral" else {}
            sample = replace(sample_of(source / "Q8_0.gguf", source), options=options)
        else:
            sample = PACKERS[format_name](folder, model_of(family))
        base = load_reference(sample.reference)
        return sample, base, tuned(folder / "adapter", base)

    def _convert_all(self):
        folders = {family: self._folders.mktemp(family) for family in FAMILIES if family not in PLAIN_CONFIGS}
        for family, folder in folders.items():
            save_for_converter(model_of(family, **as_published(family, head_size=32)), folder)
        convert(*([each, "--outtype", "q8_0", "--outfile", each / "Q8_0.gguf"] for each in folders.values()))
        return folders
