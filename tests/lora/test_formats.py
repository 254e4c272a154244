"""Each kind of adapter on every format, against peft on the weights that the formats' makers dequantize."""

import pytest

from engine.testing import random_model
from engine.testing.samples import load_reference
from tests.formats.samples import awq_sample, model_of
from tests.lora.helpers import ATTENTION, adapt_each_expert, assert_mixed_batch_matches, open_with_lora, tuned
from tests.matrix.samples import PACKERS, PLAIN_CONFIGS
from tests.support.tiny import GRAPHS


@pytest.mark.parametrize(("name", "backend"), [*((name, "uni") for name in PACKERS), ("gguf", "mp")])
def test_logprobs_match(name, backend, device, tmp_path):
    sample = PACKERS[name](tmp_path, random_model("mixtral", **PLAIN_CONFIGS["mixtral"]))
    base, ends = load_reference(sample.reference), ["embed_tokens", "lm_head"]
    adapters = [
        tuned(tmp_path / "all", base),
        tuned(tmp_path / "dora", base, 1, target_modules=ATTENTION + ends, use_dora=True),
        tuned(tmp_path / "saved", base, 2, target_modules=["v_proj"], modules_to_save=ends),
        adapt_each_expert(tmp_path / "each", base, use_dora=True),
    ]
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
