"""Every family against transformers: past windows and RoPE's original length, chunked, batched and cached."""

import subprocess
import sys

import pytest
import torch

from engine.models.registry import ARCHITECTURES
from tests.support.families import FAMILIES, ORIGINAL_LENGTH, tiny_family
from tests.support.reference import (
    FLOAT32_TOLERANCE,
    assert_idle,
    poison_pool,
    reference_logprobs,
    reported_logprobs,
)
from tests.support.tiny import GRAPHS, generate, open_engine, random_prompts, scored

# Two of these reach the original length while generating; one is exactly that long.
PROMPTS = random_prompts(1, 7, ORIGINAL_LENGTH - 5, ORIGINAL_LENGTH, ORIGINAL_LENGTH + 1, 190)
LONGEST = PROMPTS[-1]
SHARING = [LONGEST, LONGEST[:130] + PROMPTS[1], LONGEST[:35], PROMPTS[2] + LONGEST[:9]]

NO_WINDOW, NO_SCALING = {"sliding_window": None}, {"rope_scaling": None}
GEMMA2 = [NO_WINDOW, {"query_pre_attn_scalar": 1000}]
# What the comparison must notice.
MISTAKES = {
    "llama": [NO_SCALING],
    "mistral": [NO_WINDOW],
    "mixtral": [NO_WINDOW, {"num_experts_per_tok": 1}],
    "qwen2": [NO_WINDOW, NO_SCALING],
    "qwen3": [NO_WINDOW, NO_SCALING],
    "qwen3_5": [{"partial_rotary_factor": 0.5}],
    "qwen3_5_moe": [{"num_experts_per_tok": 1}],
    "qwen3_moe": [NO_WINDOW, NO_SCALING, {"norm_topk_prob": True}],
    "gemma": [{"hidden_act": "silu"}],
    "gemma2": [*GEMMA2, {"attn_logit_softcapping": None}, {"final_logit_softcapping": None}],
    "gemma3_text": [*GEMMA2, NO_SCALING],
    "gemma3": [*GEMMA2, NO_SCALING],
    "gemma4_text": [{"sliding_window": 250}, {"final_logit_softcapping": None}],
    "gemma4_unified": [{"partial_rotary_factor": 0.5}],
    "gemma4": [{"top_k_experts": 1}],
    "phi3": [NO_WINDOW, {"original_max_position_embeddings": 250}],
}
PRECISIONS = [
    pytest.param("cpu", "float32", 24, id="cpu"),
    pytest.param("cuda", "float32", 24, id="cuda-float32", marks=pytest.mark.gpu),
    *(
        pytest.param("cuda", "bfloat16", size, id=f"cuda-bfloat16-{size}", marks=pytest.mark.gpu)
        for size in (64, 96, 128, 256)
    ),
]


def run(tiny, device, dtype, **options):
    options |= {"device": device, "dtype": dtype, "max_num_batched_tokens": 48, "async_scheduling": True}
    with open_engine(tiny.path, **options) as llm:
        assert options.get("enforce_eager") or GRAPHS[device] in llm.plan.features
        poison_pool(llm)
        cold = generate(llm, PROMPTS, scored(10, prompt_logprobs=-1))
        warm = generate(llm, SHARING, scored(10))
        assert_idle(llm)
    # A state is kept where two prompts part only once that has been seen.
    has_states = tiny.model.config.model_type.startswith("qwen3_5")
    assert [output.num_cached_tokens for output in warm[:2]] == [176, 0 if has_states else 128]
    return cold + warm


def agrees(tiny, outputs, dtype):
    """In 16 bits: whether the outputs are about as near to float32 as transformers' own are."""
    narrow = None if dtype == "float32" else tiny.rounded_to(getattr(torch, dtype))
    ours, theirs = [], []
    for output in outputs:
        values, places = reported_logprobs(output)
        tokens = output.prompt_token_ids, output.outputs[0].token_ids
        exact = reference_logprobs(tiny.model, *tokens)[places]
        ours.append((values - exact).abs())
        if narrow:
            theirs.append((reference_logprobs(narrow, *tokens)[places] - exact).abs())
    if not narrow:
        return torch.cat(ours).max() < FLOAT32_TOLERANCE
    # Rounding sends a few tokens to other experts, and the largest error is a matter of which.
    has_experts = any("experts" in name for name, _ in tiny.model.named_parameters())
    measures = [torch.mean] if has_experts else [torch.mean, torch.max]
    return all(measure(torch.cat(ours)) < 1.5 * measure(torch.cat(theirs)) for measure in measures)


@pytest.mark.parametrize(("place", "dtype", "head_size"), PRECISIONS)
@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_match_transformers(family, place, dtype, head_size, tmp_path):
    tiny = tiny_family(tmp_path, family, head_size, stored_dtype=getattr(torch, dtype))
    assert agrees(tiny, run(tiny, place, dtype), dtype)
    if head_size <= 64:
        for mistake in MISTAKES[family]:
            outputs = run(tiny, place, dtype, hf_overrides=mistake, enforce_eager=True)
            assert not agrees(tiny, outputs, dtype), mistake


def test_every_registered_family_is_compared():
    assert {architecture.name for architecture in ARCHITECTURES} <= set(FAMILIES)


@pytest.mark.parametrize("family", ["gemma3_text", "phi3", "qwen3_moe"])
def test_the_reference_kernels(family, device, tmp_path):
    tiny = tiny_family(tmp_path, family)
    assert agrees(tiny, run(tiny, device, "float32", kernels="torch", enforce_eager=True), "float32")


def test_the_triton_kernels_in_the_interpreter(tmp_path):
    pytest.importorskip("triton")
    script = f"""
from tests.support.interpreter import start_interpreter
start_interpreter()
from tests.support.families import tiny_family
from tests.support.reference import assert_matches
from tests.support.tiny import generate, open_engine, random_prompts, scored
tiny = tiny_family({str(tmp_path)!r}, "qwen3_moe", num_hidden_layers=2, num_experts=4, sliding_window=9)
with open_engine(tiny.path, kernels="triton", async_scheduling=True, max_num_batched_tokens=24) as llm:
    assert_matches(tiny.model, generate(llm, random_prompts(3, 37), scored(3, temperature=1, top_p=0.9)))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
