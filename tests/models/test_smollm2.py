"""A real model, against transformers in float32."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from engine import LLM, SamplingParams
from tests.lora.helpers import tuned
from tests.support.reference import assert_idle, assert_matches, largest_error, scheduler_of
from tests.support.tiny import generate, tokens_of

pytestmark = pytest.mark.hub
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n    ",
    "Paged attention keeps each sequence's keys and values in small blocks, which need not be adjacent, "
    "so that memory is neither reserved in advance nor wasted. The main advantage of this is",
    "東京は日本の",
]
NUM_TOKENS = 24
PARAMS = SamplingParams(temperature=0, max_tokens=NUM_TOKENS, ignore_eos=True, logprobs=10)


@pytest.fixture(scope="module")
def reference():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


@pytest.fixture(scope="module")
def check(reference):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    expected = {}
    for prompt in PROMPTS:
        inputs = tokenizer(prompt, return_tensors="pt")
        ids = reference.generate(**inputs, do_sample=False, max_new_tokens=NUM_TOKENS, eos_token_id=None)
        expected[prompt] = ids[0, -NUM_TOKENS:].tolist()

    def check(outputs):
        assert tokens_of(outputs) == [expected[output.prompt] for output in outputs]
        for output in outputs:
            assert output.outputs[0].text == tokenizer.decode(
                expected[output.prompt], skip_special_tokens=True
            )
        assert_matches(reference, outputs)

    return check


def test_three_kv_heads_on_two_ranks(check):
    with LLM(MODEL, device="cpu", dtype="float32", tensor_parallel_size=2, max_model_len=99) as llm:
        check(generate(llm, PROMPTS, PARAMS))


def test_alone_batched_and_from_the_prefix_cache(check):
    with LLM(MODEL, device="cpu", dtype="float32", block_size=4) as llm:
        check([generate(llm, prompt, PARAMS)[0] for prompt in PROMPTS])
        cached = generate(llm, PROMPTS, PARAMS)
        assert all(output.num_cached_tokens > 0 for output in cached)
        check(cached)
        llm.reset_prefix_cache()
        cold = generate(llm, PROMPTS, PARAMS.model_copy(update={"prompt_logprobs": 2}))
        assert not any(output.num_cached_tokens for output in cold)
        assert all(output.prompt_logprobs for output in cold)
        check(cold)


def test_chunked_in_a_worker_process(check):
    options = {"max_num_batched_tokens": 7, "distributed_executor_backend": "mp", "async_scheduling": True}
    with LLM(MODEL, device="cpu", dtype="float32", **options) as llm:
        check(generate(llm, PROMPTS, PARAMS))


def test_preempted(check):
    with LLM(MODEL, device="cpu", dtype="float32", block_size=4, num_gpu_blocks_override=20) as llm:
        check(generate(llm, PROMPTS, PARAMS))
        assert scheduler_of(llm).num_preemptions > 0
        assert_idle(llm)


def test_a_chat_with_the_default_settings_gets_its_answer():
    with LLM(MODEL) as llm:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        (output,) = llm.chat(messages, SamplingParams(temperature=0, max_tokens=200), use_tqdm=False)
        assert output.prompt_token_ids == llm.get_tokenizer().apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False
        )
    assert "Paris" in output.outputs[0].text
    assert output.outputs[0].finish_reason == "stop"


def test_an_adapter_beside_the_base_model(check, reference, tmp_path):
    adapter = tuned(tmp_path, reference, r=16, lora_alpha=8)
    with LLM(MODEL, device="cpu", dtype="float32", enable_lora=True) as llm:
        outputs = llm.generate(PROMPTS * 2, PARAMS, lora_request=[None] * 4 + [adapter.request] * 4)
    check(outputs[:4])
    assert_matches(adapter.model, outputs[4:])
    assert min(largest_error(reference, output) for output in outputs[4:]) > 0.1
