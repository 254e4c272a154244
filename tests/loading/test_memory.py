"""Settings that decide the device and its memory."""

from dataclasses import replace

import psutil
import pytest

from engine import InsufficientMemoryError, OptionError
from engine.bench.shapes import model_for
from engine.loading.core_plugin import create_host
from engine.loading.memory import size_kv_cache
from engine.loading.planner import draw_up
from engine.plugin import CoreOptions
from tests.support.tiny import generate, open_engine, random_prompts, scored


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_model_len": 257}, OptionError, "past the model's 256 positions"),
        (
            {"max_model_len": 100, "num_gpu_blocks_override": 6},
            InsufficientMemoryError,
            "96 tokens.*needs 7 blocks",
        ),
        (
            {"kv_cache_memory_bytes": 9, "num_gpu_blocks_override": None},
            InsufficientMemoryError,
            "kv_cache_memory_bytes",
        ),
        ({"num_gpu_blocks_override": 10**12}, InsufficientMemoryError, "lower num_gpu_blocks_override"),
        (
            {"load_format": "dummy", "hf_overrides": {"vocab_size": 10**11}},
            InsufficientMemoryError,
            "smaller model",
        ),
        ({"load_format": "npcache"}, OptionError, "load_format 'npcache'"),
        ({"device": "cuda:99"}, OptionError, "no device cuda:99"),
        ({"kernels": "triton"}, OptionError, "Use numba or torch"),
    ],
)
def test_settings_that_cannot_be_met(options, error, message, tiny, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(error, match=message):
        open_engine(tiny.path, **options)


@pytest.mark.parametrize(("is_built", "fix"), [(False, "a CUDA build of torch"), (True, "the driver")])
def test_a_missing_gpu_is_traced_to_its_cause(is_built, fix, tiny, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.backends.cuda.is_built", lambda: is_built)
    with pytest.raises(OptionError, match=fix):
        open_engine(tiny.path, device="cuda")


def test_a_cpus_pool_is_modest_and_untouched_until_used(tiny, cpu_llm):
    before = psutil.Process().memory_info().rss
    with open_engine(tiny.path, num_gpu_blocks_override=None) as llm:
        generate(llm, random_prompts(100), scored())
        assert psutil.Process().memory_info().rss - before < llm.plan.kv_bytes / 8
    assert llm.plan.kv_bytes <= 4 * 2**30


def test_a_cpu_keeps_sixteen_bit_weights_even_for_float32():
    with model_for("smollm2-135m") as model:
        plan = draw_up(
            create_host(),
            {"model": model, "load_format": "dummy", "dtype": "float32", "device": "cpu"},
        ).plan
    num_parameters, num_norm_weights = 134_515_008, 61 * 576
    assert plan.weight_bytes == 2 * num_parameters + 2 * num_norm_weights


def test_a_card_that_others_use_is_shared_and_they_are_named_when_it_is_too_full(cpu_llm):
    plan, options, card = replace(cpu_llm.plan, device="cuda:0"), CoreOptions(model="m"), 2**30
    for free, taken in ((card, 0.92 * card), (card // 2, 0.46 * card)):
        sized = size_kv_cache(plan, options, card, free)
        assert 0 <= taken - (sized.weight_bytes + sized.activation_bytes + sized.kv_bytes) < sized.block_bytes
    with pytest.raises(InsufficientMemoryError, match="close the programs that hold"):
        size_kv_cache(plan, options, card, plan.weight_bytes)
