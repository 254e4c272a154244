"""Adapters on every format, against peft on the weights that the formats' makers dequantize."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from engine.testing import Packed, random_model, write_sample
from engine.testing.samples import load_reference
from tests.formats.samples import aqlm_sample, awq_sample, gptq_sample, is_projection, model_of
from tests.gguf_files.writing import gguf_sample
from tests.lora.helpers import ATTENTION, adapt_each_expert, assert_mixed_batch_matches, open_with_lora, tuned
from tests.support.tiny import GRAPHS


def rounded_sample(folder, model):
    def pack(name, matrix):
        scales, zeros = matrix.abs().amax(1) / 127, torch.zeros(len(matrix), dtype=torch.int32)
        rounded = torch.fake_quantize_per_channel_affine(matrix, scales, zeros, 0, -127, 127)
        return Packed({"weight": matrix}, rounded) if is_projection(name) else None

    return replace(write_sample(folder, pack, model=model), options={"quantization": "rounded"})


FORMATS = {
    "dense": lambda folder, model: write_sample(folder, lambda name, matrix: None, model=model),
    "awq": awq_sample,
    "gptq": partial(gptq_sample, desc_act=True),
    "aqlm": aqlm_sample,
    "gguf": lambda folder, model: gguf_sample(folder, ("Q8_0", "Q4_0", "Q5_1"), model),
    "rounded": rounded_sample,
}
MODELS = {"llama": {}, "mixtral": {"num_local_experts": 5, "num_experts_per_tok": 2}}


@pytest.mark.parametrize(("family", "backend"), [("llama", "uni"), ("mixtral", "uni"), ("mixtral", "mp")])
@pytest.mark.parametrize("name", FORMATS)
def test_logprobs_match(name, family, backend, device, tmp_path):
    sample = FORMATS[name](tmp_path, random_model(family, **MODELS[family]))
    base, ends = load_reference(sample.reference), ["embed_tokens", "lm_head"]
    adapters = [
        tuned(tmp_path / "all", base),
        tuned(tmp_path / "dora", base, 1, target_modules=ATTENTION + ends, use_dora=True),
        tuned(tmp_path / "saved", base, 2, target_modules=["v_proj"], modules_to_save=ends),
    ]
    if family == "mixtral":
        adapters.append(adapt_each_expert(tmp_path / "each", base, use_dora=True))
    options = {"max_num_seqs": 4, "max_num_batched_tokens": 32, "distributed_executor_backend": backend}
    with open_with_lora(sample.model, device=device, **options, **sample.options) as llm:
        assert_mixed_batch_matches(llm, base, *adapters)
    assert name in llm.plan.formats
    # The example has a kernel only for GPUs.
    assert GRAPHS[device] in llm.plan.features or (name, device) == ("rounded", "cpu")


def test_the_reference_kernels(tmp_path):
    sample = awq_sample(tmp_path, model_of("qwen3_moe"))
    base = load_reference(sample.reference)
    with open_with_lora(sample.model, kernels="torch") as llm:
        assert_mixed_batch_matches(llm, base, tuned(tmp_path / "all", base))
