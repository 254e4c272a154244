"""The engine runs whatever other libraries have done to torch, and leaves it as found."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch

from engine import SamplingParams
from engine.plugin import Target
from engine.runtime.torch_state import isolated
from tests.support.families import tiny_family
from tests.support.reference import assert_matches
from tests.support.tiny import generate, open_engine

PROMPTS = ["the quick brown", "a model reads", "the lazy dog sleeps in", "small weights are " * 20]


@contextmanager
def setting(setter, value, usual):
    setter(value)
    try:
        yield
    finally:
        setter(usual)


PATCHES = {
    "meta device": lambda device: setting(torch.set_default_device, "meta", None),
    "own device": lambda device: setting(torch.set_default_device, device, None),
    "float64": lambda device: setting(torch.set_default_dtype, torch.float64, torch.float32),
    "bfloat16": lambda device: setting(torch.set_default_dtype, torch.bfloat16, torch.float32),
    "fast matmul": lambda device: setting(torch.set_float32_matmul_precision, "medium", "highest"),
    "deterministic": lambda device: setting(torch.use_deterministic_algorithms, True, False),
    "no grad": lambda device: torch.no_grad(),
    "inference": lambda device: torch.inference_mode(),
    "autocast": lambda device: torch.autocast(device, torch.bfloat16),
}


@pytest.fixture(scope="module", params=["gemma", "qwen3_moe"])
def model(request, tmp_path_factory):
    return tiny_family(tmp_path_factory.mktemp("patched"), request.param)


def snapshot(device):
    return (
        torch.get_default_device(),
        torch.get_default_dtype(),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled(device),
        torch.get_float32_matmul_precision(),
        torch.get_num_threads(),
        torch.get_rng_state().tolist(),
        device == "cuda" and (torch.cuda.current_stream(), torch.cuda.get_rng_state().tolist()),
    )


@pytest.mark.parametrize("patch", PATCHES)
@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_a_patched_torch(patch, kernels, model, device):
    options = {"device": device, "kernels": kernels, "tensor_parallel_size": 1, "gpu_memory_utilization": 0.9}
    params = SamplingParams(
        temperature=0.8, top_p=0.95, logprobs=5, prompt_logprobs=1, repetition_penalty=1.1
    )
    with PATCHES[patch](device):
        before = snapshot(device)
        with open_engine(model.path, **options) as llm:
            outputs = generate(llm, PROMPTS, params)
            for _ in llm.stream(PROMPTS[0], SamplingParams(max_tokens=2)):
                assert snapshot(device) == before
        assert snapshot(device) == before
    assert_matches(model.model, outputs)


def test_a_precision_for_all_backends_can_still_be_taken_back(device):
    matmul = (torch.backends.mkldnn if device == "cpu" else torch.backends.cuda).matmul
    matmul.fp32_precision = "none"
    with setting(partial(setattr, torch.backends, "fp32_precision"), "tf32", "none"):
        with isolated(Target(torch.device(device), torch.float32, torch.float32, "torch")):
            assert matmul.fp32_precision == "ieee"
        assert matmul.fp32_precision == "tf32"
    assert matmul.fp32_precision == "none"


def test_float16_products_are_summed_in_float32_whatever_the_process_allows(device):
    matmul = torch.backends.cuda.matmul
    with setting(partial(setattr, matmul, "allow_fp16_accumulation"), True, False):
        with isolated(Target(torch.device(device), torch.float16, torch.float16, "torch")):
            assert not matmul.allow_fp16_accumulation
        assert matmul.allow_fp16_accumulation


@pytest.mark.gpu
def test_a_cpu_engine_under_a_cuda_default_and_a_gpu_engine_on_changing_streams(tiny):
    params = SamplingParams(logprobs=5, ignore_eos=True, output_kind=0)
    with setting(torch.set_default_device, "cuda", None), open_engine(tiny.path, device="cpu") as llm:
        outputs = generate(llm, PROMPTS, params)
    with open_engine(tiny.path, device="cuda") as llm:
        stream = llm.stream(PROMPTS[-1], params)
        for _ in range(params.max_tokens):
            with torch.cuda.stream(torch.cuda.Stream()):
                output = next(stream)
    assert_matches(tiny.model, [*outputs, output])
