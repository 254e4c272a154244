"""What the matrix leaves out: experts in several formats, and the reference kernels."""

from functools import partial

import pytest

from tests.formats.helpers import assert_logits_match
from tests.formats.samples import aqlm_sample, awq_sample, gptq_sample, is_projection, model_of

FORMATS = {"awq": awq_sample, "gptq": partial(gptq_sample, desc_act=True), "aqlm": aqlm_sample}


@pytest.mark.parametrize("name", FORMATS)
def test_some_experts_and_projections_left_dense(name, device, tmp_path):
    def is_chosen(module):
        return is_projection(module) and not module.endswith(("k_proj", "experts.1.w1", "experts.3.w2"))

    sample = FORMATS[name](tmp_path, model_of("mixtral"), is_chosen=is_chosen)
    assert_logits_match(sample, device=device, max_num_seqs=4, max_num_batched_tokens=32)


@pytest.mark.parametrize("name", FORMATS)
def test_the_reference_kernels(name, tmp_path):
    assert_logits_match(FORMATS[name](tmp_path, model_of("qwen3_moe")), kernels="torch")
