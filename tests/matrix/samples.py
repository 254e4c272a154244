"""A tiny model of any family in any format, packed by the format's makers, with a peft adapter for it."""

import copy
import re
from dataclasses import replace
from functools import cache, partial

import torch
from torch.utils._python_dispatch import _disable_current_modes

from engine.models.registry import ARCHITECTURES
from engine.testing import Packed, random_model, write_sample
from engine.testing.samples import load_reference
from tests.formats.bnb import bitsandbytes_sample
from tests.formats.fp8_samples import fp8_sample
from tests.formats.samples import (
    aqlm_sample,
    autoround_sample,
    awq_sample,
    compressed_sample,
    gptq_sample,
    is_projection,
    model_of,
)
from tests.gguf_files.converting import convert, sample_of, save_for_converter
from tests.gguf_files.writing import gguf_sample
from tests.lora.helpers import tuned
from tests.support.families import as_published

_NOT_LINEAR = re.compile(r"embed_tokens|lm_head|vision|visual|\.gate$|\.router\.")


def rounded_sample(folder, model):
    def pack(name, matrix):
        scales, zeros = matrix.abs().amax(1) / 127, torch.zeros(len(matrix), dtype=torch.int32)
        rounded = torch.fake_quantize_per_channel_affine(matrix, scales, zeros, 0, -127, 127)
        # A weight halfway between two codes may go either way, so none is stored there.
        return (
            Packed({"weight": matrix.lerp(rounded, 0.01)}, rounded) if not _NOT_LINEAR.search(name) else None
        )

    return replace(write_sample(folder, pack, model=model), options={"quantization": "rounded"})


PACKERS = {
    "dense": lambda folder, model: write_sample(folder, lambda name, matrix: None, model=model),
    "awq": awq_sample,
    "gptq": partial(gptq_sample, desc_act=True),
    "aqlm": aqlm_sample,
    "autoround": autoround_sample,
    "compressed-tensors": compressed_sample,
    "fp8": partial(fp8_sample, is_chosen=is_projection),
    "bitsandbytes": partial(bitsandbytes_sample, is_chosen=is_projection),
    "gguf": lambda folder, model: gguf_sample(folder, ("Q8_0", "Q4_0", "Q5_1"), model),
    "rounded": rounded_sample,
}
# Those that `gguf_sample` can write. The others go through llama.cpp's converter.
PLAIN_CONFIGS = {
    "llama": {"head_dim": 32},
    "mixtral": {"head_dim": 32, "num_local_experts": 5, "num_experts_per_tok": 2},
}


def with_every_expert_chosen(references):
    """As `hf_overrides`, and as the models that follow them."""
    changed, config = copy.deepcopy(references), references[None].config.get_text_config()
    count = getattr(config, "num_experts", None) or config.num_local_experts
    entry = "top_k_experts" if hasattr(config, "top_k_experts") else "num_experts_per_tok"
    for module in (each for model in changed.values() for each in model.modules()):
        if hasattr(module, "top_k"):
            module.top_k = count
        if hasattr(getattr(module, "config", None), entry):
            setattr(module.config, entry, count)
    return {entry: count}, changed


def remembering(model):
    """For a reference that is asked the same twice, and that an engine's guard would only slow down."""

    @cache
    def run(token_ids):
        with _disable_current_modes():
            return model(torch.tensor([token_ids]))

    return lambda batch: run(tuple(batch[0].tolist()))


class Samples:
    """Each is made once, when it is first wanted."""

    def __init__(self, folders):
        self._folders = folders
        for name in ("get", "adapter", "_model", "_convert_all"):
            setattr(self, name, cache(getattr(self, name)))

    def get(self, format_name, family):
        """The sample and its reference."""
        if format_name == "gguf" and family not in PLAIN_CONFIGS:
            source = self._convert_all()[family]
            # The converter files Mistral under Llama.
            options = {"hf_overrides": {"model_type": family}} if family == "mistral" else {}
            sample = replace(sample_of(source / "Q8_0.gguf", source), options=options)
        else:
            sample = PACKERS[format_name](
                self._folders.mktemp(f"{format_name}-{family}"), self._model(family)
            )
        return sample, load_reference(sample.reference)

    def adapter(self, format_name, family):
        return tuned(self._folders.mktemp("adapter"), self.get(format_name, family)[1])

    def _model(self, family):
        return random_model(family, **PLAIN_CONFIGS[family]) if family in PLAIN_CONFIGS else model_of(family)

    def _convert_all(self):
        families = [each.name for each in ARCHITECTURES if each.name not in PLAIN_CONFIGS]
        folders = {family: self._folders.mktemp(family) for family in families}
        for family, folder in folders.items():
            save_for_converter(model_of(family, **as_published(family, head_size=32)), folder)
        convert(*([each, "--outtype", "q8_0", "--outfile", each / "Q8_0.gguf"] for each in folders.values()))
        return folders
