"""What only a GPU can show: copies that really overlap, and real memory."""

import random
import threading

import psutil
import pytest
import torch
from numba.core import event
from safetensors.torch import save_file

from engine import LLM, SamplingParams
from engine.bench.shapes import model_for
from engine.loading.core_plugin import create_host
from engine.loading.planner import draw_up
from engine.runtime import runner
from engine.runtime.graphs import shape_for
from engine_offload.cpu import layer_split
from engine_offload.schedule import Scheduler
from tests.lora.helpers import tuned
from tests.offload.helpers import ALL
from tests.support.reference import assert_matches, poison_pool, reported_logprobs
from tests.support.stalls import neither_compiling_nor_waiting
from tests.support.tiny import generate, open_engine, random_prompts, scored

pytestmark = pytest.mark.gpu
DUMMY = {"load_format": "dummy", "skip_tokenizer_init": True, "device": "cuda"}


@pytest.mark.parametrize("model", ["deep", "moe"])
def test_graphs_of_every_size_between_eager_steps(model, request, monkeypatch):
    tiny, rng, shapes = request.getfixturevalue(model), random.Random(0), []
    monkeypatch.setattr(runner, "shape_for", lambda *given: shapes.append(shape_for(*given)) or shapes[-1])
    prompts = random_prompts(*(rng.choice([1, 5, 16, 17, 70, 150]) for _ in range(90)))
    options = {"max_num_seqs": 70, "max_num_batched_tokens": 700, "num_gpu_blocks_override": 900}
    with open_engine(tiny.path, device="cuda", cpu_offload_gb=ALL, expert_cache_gb=0.001, **options) as llm:
        poison_pool(llm)
        outputs = generate(llm, prompts, [scored(rng.randint(1, 40), logprobs=5) for _ in prompts])
    assert_matches(tiny.model, outputs)
    assert {shape and bool(shape.num_long_tiles) for shape in shapes} == {None, False, True}


@pytest.mark.parametrize("cpu_share", [0, 0.5])
@pytest.mark.parametrize("eager", [False, True], ids=["graphs", "eager"])
def test_requests_neither_compile_nor_wait_for_the_device(eager, cpu_share, moe, tmp_path):
    rng, requests = random.Random(0), [None, tuned(tmp_path, moe.model).request]
    options = {
        "dtype": "bfloat16",
        "enforce_eager": eager,
        "max_num_batched_tokens": 600,
        "enable_lora": True,
        "cpu_compute_share": cpu_share,
    }
    with (
        open_engine(moe.path, device="cuda", cpu_offload_gb=ALL, **options) as llm,
        neither_compiling_nor_waiting(),
        event.install_recorder("numba:compiler_lock") as numba_calls,
    ):
        for count in [*range(1, 20)] * 2:
            prompts = random_prompts(*(rng.randint(1, 120) for _ in range(count)), seed=rng.random())
            llm.generate(
                prompts, SamplingParams(max_tokens=3), lora_request=rng.choice(requests), use_tqdm=False
            )
    assert not numba_calls.buffer


@pytest.mark.parametrize("eager", [False, True], ids=["graphs", "eager"])
@pytest.mark.parametrize(
    ("shape", "quantization"), [("llama-3-8b", None), ("llama-3-8b", "gguf"), ("qwen3-30b-a3b", "awq")]
)
def test_at_a_real_size_offloading_changes_no_bit(shape, quantization, eager):
    """These copies take long enough for a kernel that started early to read the weights before."""
    options = {**DUMMY, "quantization": quantization, "enforce_eager": eager, "num_gpu_blocks_override": 200}
    options |= {"hf_overrides": {"num_hidden_layers": 3, "vocab_size": 9000}, "max_num_batched_tokens": 1024}
    # Sizes at which both engines have a graph, so that both pad alike.
    batches, found = [[1], [1] * 4, [32], [1000]], []
    with model_for(shape) as model:
        for gib in (0, ALL):
            with LLM(model, cpu_offload_gb=gib, cpu_compute_share=0, max_num_seqs=4, **options) as llm:
                outputs = [generate(llm, random_prompts(*each), scored(12, logprobs=5)) for each in batches]
                found.append([each.outputs for batch in outputs for each in batch])
    assert found[0] == found[1]


@pytest.mark.parametrize("eager", [False, True], ids=["graphs", "eager"])
@pytest.mark.parametrize(("shape", "quantization"), [("llama-3-8b", "gguf"), ("qwen3-30b-a3b", "awq")])
def test_at_a_real_size_the_cpu_agrees_with_the_device(shape, quantization, eager, monkeypatch):
    """These jobs take long enough for a kernel that did not wait to read the result before."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    options = {**DUMMY, "quantization": quantization, "enforce_eager": eager, "num_gpu_blocks_override": 200}
    options |= {"hf_overrides": {"num_hidden_layers": 3, "vocab_size": 9000}, "max_num_batched_tokens": 8}
    options |= {"dtype": "float32", "max_logprobs": -1, "max_num_seqs": 4, "cpu_offload_gb": ALL}
    found = []
    with model_for(shape) as model:
        for share in (0, 0.5):
            with LLM(model, cpu_compute_share=share, **options) as llm:
                outputs = generate(llm, random_prompts(1, 2, 5), [scored(3 * n) for n in (1, 2, 3)])
                found.append(torch.cat([reported_logprobs(each)[0] for each in outputs]))
                assert bool(llm.get_counters()["cpu_bytes"]) == bool(share)
    torch.testing.assert_close(*found, rtol=0, atol=1e-3)


def test_at_a_real_size_in_16_bits_a_measured_share_stays_near(monkeypatch):
    """Any share counts as a gain here, so that a busy machine has one too."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    monkeypatch.setattr(layer_split, "WORTHWHILE", 100)
    monkeypatch.setattr(Scheduler, "fastest", lambda own, costs: own.with_share(0.5, costs.cpu_seconds))
    options = {**DUMMY, "quantization": "gguf", "num_gpu_blocks_override": 200, "cpu_offload_gb": ALL}
    options |= {"hf_overrides": {"num_hidden_layers": 3, "vocab_size": 9000}, "max_num_batched_tokens": 8}
    found = []
    with model_for("llama-3-8b") as model:
        for share in (0, "auto"):
            with LLM(model, cpu_compute_share=share, max_logprobs=-1, max_num_seqs=4, **options) as llm:
                outputs = [generate(llm, random_prompts(size), scored(1))[0] for size in (1, 2, 3, 7)]
                rows = [output.outputs[0].logprobs[0] for output in outputs]
                found.append(torch.tensor([[row[token].logprob for token in range(9000)] for row in rows]))
    assert "GB/s" in llm.plan.host_weights.cpu_remark
    assert list(llm.plan.host_weights.cpu_shares) == [1, 2, 4, 8]
    assert 0 < (found[0] - found[1]).abs().mean() < found[0].std() / 10


@pytest.mark.parametrize(("shape", "layers"), [("llama-3-8b", 6), ("mixtral-8x7b", 2)])
def test_the_host_gains_what_the_device_is_spared_and_close_gives_both_back(shape, layers):
    def open_and_close(gib):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated(), psutil.Process().memory_info().rss
        with LLM(model, cpu_offload_gb=gib, **options) as llm:
            device_bytes = torch.cuda.memory_allocated() - before[0]
            host_bytes = psutil.Process().memory_info().rss - before[1]
            assert torch.cuda.max_memory_allocated() - before[0] <= llm.plan.device_bytes
        return llm.plan, device_bytes, host_bytes, psutil.Process().memory_info().rss - before[1]

    options = {**DUMMY, "hf_overrides": {"num_hidden_layers": layers}, "num_gpu_blocks_override": 64}
    options |= {"max_num_seqs": 2, "max_num_batched_tokens": 16, "enforce_eager": True}
    with model_for(shape) as model:
        # The first engine compiles, and leaves cuBLAS's workspaces behind.
        _, (_, whole_bytes, _, _), (plan, device_bytes, host_bytes, kept) = map(open_and_close, (5.6, 0, 5.6))
    assert host_bytes == pytest.approx(plan.offloaded_bytes, rel=0.03)
    assert whole_bytes - device_bytes == pytest.approx(
        plan.offloaded_bytes - plan.host_weights.buffer_bytes, rel=0.01
    )
    assert kept < plan.offloaded_bytes / 30


@pytest.mark.parametrize(("shape", "layers"), [("llama-3-8b", 6), ("mixtral-8x7b", 1)])
def test_loading_a_file_takes_at_most_a_tenth_more_of_the_host(shape, layers):
    def watch():
        while not is_ready.wait(0.002):
            sizes.append(psutil.Process().memory_info().rss)

    options = {
        "hf_overrides": {"num_hidden_layers": layers, "vocab_size": 32000},
        "num_gpu_blocks_override": 64,
    }
    options |= {"max_num_seqs": 2, "max_num_batched_tokens": 16, "enforce_eager": True, "cpu_offload_gb": ALL}
    with model_for(shape) as model:
        dummy = draw_up(create_host(), {"model": model, **DUMMY, **options}).checkpoint
        tensors = {name: dummy.read(name, torch.device("cuda")) for name in dummy.tensors}
        save_file(tensors, f"{model}/model.safetensors")
        # The first engine compiles.
        LLM(model, **DUMMY, **options).close()
        sizes, is_ready = [psutil.Process().memory_info().rss], threading.Event()
        threading.Thread(target=watch, daemon=True).start()
        try:
            with LLM(model, **DUMMY | {"load_format": "auto"}, **options) as llm:
                assert 0.9 < (max(sizes) - sizes[0]) / llm.plan.offloaded_bytes <= 1.1
        finally:
            is_ready.set()


def test_auto_keeps_within_the_card_that_it_is_given():
    cap, options = 4 * 2**30, {"max_model_len": 3000, "hf_overrides": {"num_hidden_layers": 6}}
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    with (
        model_for("llama-3-8b") as model,
        LLM(model, **DUMMY, gpu_memory=cap, cpu_offload_gb="auto", max_num_seqs=64, **options) as llm,
    ):
        generate(llm, random_prompts(*[40] * 100, 2990), SamplingParams(top_p=0.9, logprobs=5, max_tokens=9))
    assert llm.plan.host_weights.host_bytes["layers"]
    assert torch.cuda.max_memory_reserved() - before <= llm.plan.device_bytes <= 0.92 * cap
