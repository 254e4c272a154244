"""A real model, converted and quantized by llama.cpp's own tools."""

import math
import re
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from engine import LLM, SamplingParams
from engine.testing.samples import load_reference
from tests.gguf_files.converting import convert, quantize, sample_of
from tests.support import llama_cpp
from tests.support.reference import assert_matches

pytestmark = pytest.mark.hub
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
TEXT = Path(__file__).parents[2] / "LICENSE"
CONTEXT, CHUNKS = 256, 4


@pytest.fixture(scope="module")
def source():
    return Path(snapshot_download(MODEL, allow_patterns=["*.json", "merges.txt", "model.safetensors"]))


@pytest.fixture(scope="module")
def converted(source, tmp_path_factory):
    convert(
        [source, "--outtype", "bf16", "--outfile", path := tmp_path_factory.mktemp("smollm2") / "BF16.gguf"]
    )
    return path


@pytest.fixture(scope="module", params=["Q8_0", "Q4_K_M"])
def path(converted, request):
    return quantize(converted, request.param)


def test_the_file_alone_answers_as_transformers_does(path, source):
    with LLM(path, device="cpu", dtype="float32") as llm:
        outputs = llm.chat(QUESTION, SamplingParams(temperature=0, max_tokens=60, logprobs=5), use_tqdm=False)
    prompt = AutoTokenizer.from_pretrained(source).apply_chat_template(QUESTION, add_generation_prompt=True)
    assert outputs[0].prompt_token_ids == prompt["input_ids"]
    (answer,) = outputs[0].outputs
    assert ("Paris" in answer.text, "<|im_end|>" in answer.text, answer.finish_reason) == (
        True,
        False,
        "stop",
    )
    assert_matches(load_reference(sample_of(path, source).reference), outputs)


def perplexity(path, **options):
    """As `llama-perplexity` has it: over the second half of each chunk."""
    with LLM(path, device="cpu", **options) as llm:
        ids = llm.get_tokenizer().encode(TEXT.read_text().removesuffix("\n"))
        chunks = [ids[start : start + CONTEXT] for start in range(0, CHUNKS * CONTEXT, CONTEXT)]
        outputs = llm.generate(chunks, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    logprobs = [
        output.prompt_logprobs[at][output.prompt_token_ids[at]].logprob
        for output in outputs
        for at in range(CONTEXT // 2 + 1, CONTEXT)
    ]
    return math.exp(-sum(logprobs) / len(logprobs))


def test_perplexity_is_llama_cpps(path):
    done = llama_cpp.run(
        "llama-perplexity", "-m", path, "-f", TEXT, "-c", CONTEXT, "--chunks", CHUNKS, "-t", 1
    )
    theirs = float(re.search(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)[1])
    # Both round activations to 8 bits, each in its own way.
    assert perplexity(path) == pytest.approx(theirs, rel=0.02)


def test_another_tokenizer_may_be_named(converted):
    with LLM(converted, tokenizer=MODEL, device="cpu", load_format="dummy", enforce_eager=True) as llm:
        assert llm.get_tokenizer().name_or_path == MODEL
