"""`kv_cache_dtype`, against transformers with a cache that rounds what it is given."""

from functools import partial

import pytest
import torch
from transformers import DynamicCache

from engine import OptionError
from tests.support.configs import plan_of
from tests.support.reference import assert_idle, poison_pool, reference_logits, reported_logprobs
from tests.support.tiny import GRAPHS, TinyModel, generate, open_engine, random_prompts, scored

TYPES = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
PROMPTS = random_prompts(7, 33, 190)


class RoundingCache(DynamicCache):
    def __init__(self, fp8):
        super().__init__()
        self.fp8 = fp8

    def update(self, keys, values, *arguments, **options):
        keys, values = (each.to(self.fp8).to(each.dtype) for each in (keys, values))
        return super().update(keys, values, *arguments, **options)


@torch.no_grad()
def mean_errors(model, outputs, fp8):
    """Of the outputs against the rounding reference, and of that against the exact one.

    Means, because the last bit of a float32 can send a key to the other side of a rounding boundary.
    """
    errors = []
    for output in outputs:
        tokens = output.prompt_token_ids + output.outputs[0].token_ids
        # By position, because versions of transformers name the cache differently.
        rounded = model(torch.tensor([tokens]), None, None, RoundingCache(fp8)).logits[0]
        rounded, exact = rounded.log_softmax(1), reference_logits(model, tokens).log_softmax(1)
        values, places = reported_logprobs(output)
        errors.append(torch.stack([values, exact[places]]) - rounded[places])
    return torch.cat(errors, 1).abs().mean(1).tolist()


@pytest.mark.parametrize(("name", "kernels"), [("fp8", "auto"), ("fp8_e5m2", "torch")])
def test_logprobs_match_transformers(name, kernels, tiny, device):
    with open_engine(tiny.path, device=device, kv_cache_dtype=name, kernels=kernels) as llm:
        assert (GRAPHS[device] in llm.plan.features) == (kernels == "auto")
        poison_pool(llm)
        outputs = generate(llm, PROMPTS, scored(prompt_logprobs=3))
        outputs += generate(llm, PROMPTS, scored())
        assert outputs[-1].num_cached_tokens > 0
        assert_idle(llm)
    error, effect_of_rounding = mean_errors(tiny.model, outputs, TYPES[name])
    assert error < effect_of_rounding / 20


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "dtype"), [("fp8", "bfloat16"), ("fp8_e5m2", "float16")])
def test_sixteen_bits_add_less_error_than_the_cache_does(name, dtype, tmp_path):
    tiny = TinyModel(tmp_path, stored_dtype=getattr(torch, dtype), head_dim=64)
    with open_engine(tmp_path, device="cuda", dtype=dtype, kv_cache_dtype=name) as llm:
        assert "cuda_graphs" in llm.plan.features
        poison_pool(llm)
        outputs = generate(llm, PROMPTS, scored(prompt_logprobs=3))
    error, effect_of_rounding = mean_errors(tiny.model, outputs, TYPES[name])
    assert error < effect_of_rounding


def test_the_same_memory_holds_twice_the_tokens(tiny):
    options = {"dtype": "bfloat16", "kernels": "torch", "num_gpu_blocks_override": None}
    blocks, sizes = {}, set()
    for name in "auto", *TYPES:
        with open_engine(tiny.path, kv_cache_dtype=name, kv_cache_memory_bytes=3 << 16, **options) as llm:
            pages = llm._front.loop.replicas[0].worker.runner.pool.pages.values()
            assert {each.dtype for layer in pages for each in layer} == {TYPES.get(name, torch.bfloat16)}
            sizes.add(sum(each.nbytes for layer in pages for each in layer))
            blocks[name] = llm.plan.num_blocks
    assert {blocks[name] for name in TYPES} == {2 * blocks["auto"]}
    assert len(sizes) == 1


def test_an_unquantized_cache_has_the_models_dtype(tiny):
    plan = partial(plan_of, tiny.path)
    for dtype in "Float16", "half", "float32", torch.bfloat16:
        assert plan(dtype=dtype, kv_cache_dtype=dtype) == plan(dtype=dtype)
    with pytest.raises(OptionError, match=r"which is float16\. .* or set dtype='bfloat16' too"):
        plan(dtype="float16", kv_cache_dtype="bfloat16")
