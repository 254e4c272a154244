"""A real model, rounded to 4 bits and packed by GPTQModel."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from engine import LLM, SamplingParams
from engine.testing.samples import load_reference
from tests.formats.samples import gptq_sample
from tests.support.reference import assert_matches, reference_logprobs, reported_logprobs

pytestmark = pytest.mark.hub
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANSWERS = {"What is the capital of France?": "Paris", "Who wrote Romeo and Juliet?": "Shakespeare"}


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    return gptq_sample(tmp_path_factory.mktemp("smollm2"), model, group_size=32)


def ask(sample, dtype):
    params = SamplingParams(temperature=0, max_tokens=24, logprobs=5)
    with LLM(sample.model, tokenizer=MODEL, device="cpu", dtype=dtype) as llm:
        assert llm.plan.formats["gptq"] < 0.6 * 106_200_000
        outputs = llm.chat([[{"role": "user", "content": each}] for each in ANSWERS], params, use_tqdm=False)
    for output, answer in zip(outputs, ANSWERS.values(), strict=True):
        assert answer in output.outputs[0].text
    return outputs


def test_in_float32_it_answers_as_transformers_does(sample):
    assert_matches(load_reference(sample.reference), ask(sample, "float32"))


def test_rounding_activations_costs_far_less_than_rounding_weights_did(sample):
    models = (
        load_reference(sample.reference),
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
    )
    for output in ask(sample, "bfloat16"):
        values, places = reported_logprobs(output)
        tokens = output.prompt_token_ids, output.outputs[0].token_ids
        rounded, original = (reference_logprobs(model, *tokens)[places] for model in models)
        assert (values - rounded).abs().mean() < (original - rounded).abs().mean() / 4
