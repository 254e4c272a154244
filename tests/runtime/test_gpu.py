"""What only a GPU can show: graphs, measured memory, and that requests neither compile nor wait."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch

from engine import LLM, InsufficientMemoryError, SamplingParams
from engine.bench.shapes import model_for
from engine.parallel.nursery import Nursery
from engine.runtime import runner
from engine.runtime.cuda_graphs import CudaCapturer
from engine.runtime.graphs import shape_for
from tests.support.families import tiny_family
from tests.support.processes import layout
from tests.support.reference import assert_matches, poison_pool, reference_logits
from tests.support.stalls import neither_compiling_nor_waiting
from tests.support.tiny import TinyModel, generate, open_engine, random_prompts, scored

pytestmark = pytest.mark.gpu
DUMMY = {"load_format": "dummy", "skip_tokenizer_init": True, "device": "cuda"}


@pytest.mark.parametrize("eager", [False, True], ids=["graphs", "eager"])
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_moe"])
def test_steps_of_every_size_match_transformers(eager, family, tmp_path, monkeypatch):
    tiny, chosen = tiny_family(tmp_path, family), []
    monkeypatch.setattr(runner, "shape_for", lambda *given: chosen.append(shape_for(*given)) or chosen[-1])
    rng = random.Random(0)
    options = {"max_num_seqs": 70, "max_num_batched_tokens": 700, "num_gpu_blocks_override": 900}
    with open_engine(tiny.path, device="cuda", enforce_eager=eager, **options) as llm:
        poison_pool(llm)
        prompts = random_prompts(*(rng.choice([1, 5, 16, 17, 70, 150]) for _ in range(90)))
        outputs = generate(llm, prompts, [scored(rng.randint(1, 40), logprobs=5) for _ in prompts])
    assert_matches(tiny.model, outputs)
    assert {bool(shape.num_long_tiles) for shape in chosen if shape} == (set() if eager else {False, True})


@pytest.mark.parametrize("eager", [False, True], ids=["graphs", "eager"])
@pytest.mark.parametrize("family", ["llama", "gemma2", "phi3", "qwen3_moe"])
def test_requests_neither_compile_nor_wait_for_the_device(eager, family, tmp_path):
    tiny_family(tmp_path, family, head_size=32, stored_dtype=torch.bfloat16, vocab_size=5003)
    rng = random.Random(0)
    asks = [{}, {"top_k": 5}, {"top_p": 0.5}, {"min_p": 0.1}, {"logprobs": 2, "prompt_logprobs": 1}]
    asks += [
        {"repetition_penalty": 1.2, "logit_bias": {4: 1}, "allowed_token_ids": [4, 5, 6], "min_tokens": 1}
    ]
    options = {"dtype": "auto", "enforce_eager": eager, "max_num_batched_tokens": 600}
    with open_engine(tmp_path, device="cuda", **options) as llm, neither_compiling_nor_waiting():
        for count in [*range(1, 20)] * 2:
            prompts = random_prompts(*(rng.randint(1, 120) for _ in range(count)), seed=rng.random())
            generate(llm, prompts, SamplingParams(**rng.choice(asks), max_tokens=3))


def test_other_threads_may_compute_and_close_an_engine_during_a_capture(tiny):
    x, llm = torch.ones(4, device="cuda"), open_engine(tiny.path, device="cuda")
    has_computed, closing = threading.Event(), []

    def compute_and_close():
        assert torch.ones(1 << 24, device="cuda").sum().item() == 1 << 24
        has_computed.set()
        llm.close()

    def forward():
        if torch.cuda.is_current_stream_capturing():
            closing.append(pool.submit(compute_and_close))
            assert has_computed.wait(30)
            wait(closing, timeout=1)
        return 2 * x

    with ThreadPoolExecutor(1) as pool:
        graph = CudaCapturer(x.device)(forward)
        closing[0].result()
    x += 1
    graph.replay()
    assert graph.output.tolist() == [4] * 4


def test_ranks_and_their_graphs_work_in_expandable_segments(tiny, monkeypatch):
    # This process's allocator reads the variable once, and should do so now.
    torch.zeros(1, device="cuda")
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    monkeypatch.setattr("engine.parallel.launch.Nursery", Nursery)
    with open_engine(tiny.path, **layout("cuda", tp=2), cpu_offload_gb=1) as llm:
        assert "cuda_graphs" in llm.plan.features
        assert_matches(tiny.model, generate(llm, random_prompts(3, 40, 130), scored()))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@pytest.mark.parametrize(
    "options",
    [
        {"device": "cuda:1"},
        {"device": "cuda:1,0", "tensor_parallel_size": 2},
        {"device": "cuda:1,0", "pipeline_parallel_size": 2},
    ],
    ids=["second", "tensor", "pipeline"],
)
def test_on_two_cards(options, tiny):
    with open_engine(tiny.path, **options) as llm:
        assert_matches(tiny.model, generate(llm, random_prompts(3, 40, 130), scored()))
    assert torch.cuda.current_device() == 0


def test_a_sequence_beyond_element_2_to_the_31_of_the_pool(tmp_path):
    tiny = TinyModel(tmp_path, stored_dtype=torch.float16, num_hidden_layers=1, head_dim=128)
    first_far_block = 2**31 // (2 * 16 * 128)
    options = {"num_gpu_blocks_override": first_far_block + 20, "enable_prefix_caching": False}
    with open_engine(tiny.path, device="cuda", dtype="auto", **options) as llm:
        (near,) = generate(llm, random_prompts(100), scored())
        pool = llm._front.loop.replicas[0].scheduler.kv.pool
        pool.allocate(pool.num_available - 20, 1)
        (far,) = generate(llm, random_prompts(100), scored())
    assert far.outputs == near.outputs


@pytest.mark.parametrize(("shape", "layers"), [("llama-3.2-1b", 16), ("gemma-2-9b", 2), ("qwen3-30b-a3b", 2)])
def test_the_pool_takes_what_is_allowed_the_fullest_step_fits_and_close_gives_it_back(shape, layers):
    total = torch.cuda.mem_get_info()[1]
    allowed = 6 * 2**30
    options = {"gpu_memory_utilization": allowed / total, "max_num_seqs": 128, "max_num_batched_tokens": 2048}
    options["hf_overrides"] = {"num_hidden_layers": layers}
    reserved = []
    with model_for(shape) as model:
        # The first engine leaves cuBLAS's workspaces behind; the second must leave nothing.
        for _ in range(2):
            torch.cuda.empty_cache()
            reserved.append(torch.cuda.memory_reserved())
            torch.cuda.reset_peak_memory_stats()
            with LLM(model, **DUMMY, **options) as llm:
                params = SamplingParams(
                    top_p=0.9, logprobs=5, prompt_logprobs=1, presence_penalty=1, max_tokens=20
                )
                generate(llm, random_prompts(*[40] * 200, 3000), params)
                assert 0.9 * allowed < torch.cuda.max_memory_reserved() - reserved[-1] <= allowed
    assert torch.cuda.memory_reserved() <= reserved[1] < reserved[0] + 200 * 2**20


def test_too_little_memory_is_refused_with_the_setting_to_change():
    with (
        model_for("llama-3-8b") as model,
        pytest.raises(InsufficientMemoryError, match="gpu_memory_utilization"),
    ):
        LLM(model, **DUMMY, gpu_memory_utilization=0.05)


def test_running_out_while_loading_is_one_error_and_frees_the_device():
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    torch.cuda.set_per_process_memory_fraction((before + 2**30) / torch.cuda.mem_get_info()[1])
    try:
        with (
            model_for("llama-3.2-1b") as model,
            pytest.raises(InsufficientMemoryError, match="ran out") as kept,
        ):
            LLM(model, **DUMMY, num_gpu_blocks_override=8)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert kept.value.__traceback__
    assert torch.cuda.memory_reserved() <= before


def test_bfloat16_at_a_real_width_stays_as_near_to_float32_as_transformers_does(tmp_path):
    """Only weights this large take the Triton matrix products that overlap their neighbours."""
    sizes = {
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
    }
    tiny = TinyModel(tmp_path, stored_dtype=torch.bfloat16, max_position_embeddings=4096, **sizes)
    options = {"max_num_seqs": 64, "max_num_batched_tokens": 2048, "num_gpu_blocks_override": 600}
    batches = [[3000], [40] * 7, [9] * 24, [100, 3] * 32]
    with open_engine(tmp_path, device="cuda", dtype="auto", **options) as llm:
        poison_pool(llm)
        outputs = [
            output for batch in batches for output in generate(llm, random_prompts(*batch), scored(20))
        ]
    narrow, exact = tiny.rounded_to(torch.bfloat16).cuda(), tiny.model.cuda()
    tokens = outputs[0].prompt_token_ids
    theirs = reference_logits(exact, tokens).log_softmax(1) - reference_logits(narrow, tokens).log_softmax(1)
    assert_matches(exact, outputs, tolerance=theirs.abs().max())
