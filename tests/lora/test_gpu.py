"""What only a GPU can show: graphs, 16-bit kernels, and that requests neither compile nor wait."""

import logging
import random

import pytest
import torch

from engine import SamplingParams
from engine.runtime import runner
from engine.runtime.graphs import shape_for
from engine.testing.adapters import read_adapter
from tests.lora.helpers import EVERYTHING, Tuned, assert_mixed_batch_matches, open_with_lora, run, tuned
from tests.support.families import tiny_family
from tests.support.reference import assert_matches, poison_pool, reference_logits
from tests.support.stalls import neither_compiling_nor_waiting
from tests.support.tiny import TinyModel, random_prompts, scored

pytestmark = pytest.mark.gpu


def several(folder, model):
    ends = {"target_modules": ["q_proj", "embed_tokens", "lm_head"], "use_dora": True}
    configs = [{"r": 16}, {"r": 3}, ends, {"r": 20, "lora_alpha": 20}]
    return [tuned(folder / str(seed), model, seed, **config) for seed, config in enumerate(configs)]


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_graphs_of_every_size_with_adapters_that_come_and_go(family, tmp_path, monkeypatch):
    tiny, rng, shapes = tiny_family(tmp_path / "base", family), random.Random(0), []
    monkeypatch.setattr(runner, "shape_for", lambda *given: shapes.append(shape_for(*given)) or shapes[-1])
    chosen = rng.choices([*several(tmp_path, tiny.model), Tuned(None, tiny.model)], k=90)
    prompts = random_prompts(*(rng.choice([1, 5, 16, 17, 70, 150]) for _ in chosen))
    params = [scored(rng.randint(1, 40), logprobs=5) for _ in chosen]
    options = {"max_num_seqs": 70, "max_num_batched_tokens": 700, "num_gpu_blocks_override": 900}
    with open_with_lora(tiny.path, device="cuda", max_lora_rank=24, **options) as llm:
        poison_pool(llm)
        outputs = llm.generate(prompts, params, lora_request=[each.request for each in chosen])
    for each, output in zip(chosen, outputs, strict=True):
        assert_matches(each.model, [output])
    assert {shape and bool(shape.num_long_tiles) for shape in shapes} == {None, False, True}


@pytest.mark.parametrize(("family", "eager"), [("llama", True), ("qwen3_moe", False)])
def test_requests_neither_compile_nor_wait_for_the_device(family, eager, tmp_path):
    """Only DoRA and saved matrices wait, when they are first placed."""
    tiny = tiny_family(tmp_path / "base", family, head_size=32, stored_dtype=torch.bfloat16)
    requests = [None, *(tuned(tmp_path / str(r), tiny.model, r=r).request for r in (1, 7, 16))]
    rng = random.Random(0)
    options = {"dtype": "auto", "enforce_eager": eager, "max_num_batched_tokens": 600, "max_loras": 2}
    with open_with_lora(tiny.path, device="cuda", **options) as llm, neither_compiling_nor_waiting():
        for count in [*range(1, 20)] * 2:
            prompts = random_prompts(*(rng.randint(1, 120) for _ in range(count)), seed=rng.random())
            params = SamplingParams(max_tokens=3, prompt_logprobs=rng.choice([None, 1]))
            llm.generate(prompts, params, lora_request=rng.choices(requests, k=count), use_tqdm=False)


@pytest.mark.parametrize("rooms", [0, 1, 2])
def test_saved_heads_stay_on_the_card_if_there_is_room(rooms, tiny, tmp_path, caplog):
    adapters = [
        tuned(tmp_path / str(seed), tiny.model, seed, modules_to_save=["lm_head"]) for seed in range(3)
    ]
    with open_with_lora(tiny.path, device="cuda", max_loras=2, max_lora_heads=rooms) as llm:
        outputs = run(llm, random_prompts(4, 9, 20) * 2, [each.request for each in adapters] * 2)
    for each, output in zip(adapters * 2, outputs, strict=True):
        assert_matches(each.model, [output], with_prompts=True)
    warnings = [record for record in caplog.records if "max_lora_heads" in record.getMessage()]
    assert [record.levelno for record in warnings] == ([] if rooms == 2 else [logging.WARNING])


def test_without_locked_memory_there_is_one_warning(tiny, tmp_path, caplog, monkeypatch):
    def refuse(tensor):
        raise RuntimeError("out of memory")

    adapters = several(tmp_path, tiny.model)[:3]
    with open_with_lora(tiny.path, device="cuda") as llm:
        monkeypatch.setattr(torch.Tensor, "pin_memory", refuse)
        assert_mixed_batch_matches(llm, tiny.model, *adapters)
    assert caplog.text.count("could not be page-locked") == 1


def test_close_gives_the_slots_back(tiny, tmp_path):
    adapter, before = tuned(tmp_path, tiny.model), torch.cuda.memory_allocated()
    with open_with_lora(tiny.path, device="cuda", max_loras=256, max_lora_rank=256) as llm:
        run(llm, [[5]], adapter.request)
        assert torch.cuda.memory_allocated() - before > (reserved := llm.plan.reserved["lora"])
    assert torch.cuda.memory_allocated() - before < reserved / 4


def test_bfloat16_at_a_real_width_stays_as_near_to_float32_as_peft_does(tmp_path):
    """Only weights this large take the kernels that overlap their neighbours."""
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16}
    tiny = TinyModel(tmp_path / "base", stored_dtype=torch.bfloat16, max_position_embeddings=1024, **sizes)
    configs = {"r": 16, "lora_alpha": 16, "target_modules": EVERYTHING}, {"r": 64, "lora_alpha": 64}
    adapters = [tuned(tmp_path / str(seed), tiny.model, seed, **each) for seed, each in enumerate(configs)]
    options = {"max_num_seqs": 64, "max_num_batched_tokens": 1024, "num_gpu_blocks_override": 600}
    batches = [[900], [30], [40] * 7, [9] * 24, [100, 3] * 32]
    with open_with_lora(tiny.path, device="cuda", dtype="auto", max_lora_rank=64, **options) as llm:
        outputs = {each: [] for each in adapters}
        for seed, batch in enumerate(batches):
            chosen = [adapters[(seed + index) % 2] for index in range(len(batch))]
            prompts, requests = random_prompts(*batch, seed=seed), [each.request for each in chosen]
            for each, output in zip(
                chosen, llm.generate(prompts, scored(20), lora_request=requests), strict=True
            ):
                outputs[each].append(output)
    (tokens,) = random_prompts(1024)
    for each in adapters:
        narrow, exact = read_adapter(each.folder, tiny.rounded_to(torch.bfloat16)).cuda(), each.model.cuda()
        theirs = reference_logits(exact, tokens).log_softmax(1) - reference_logits(
            narrow, tokens
        ).log_softmax(1)
        assert_matches(exact, outputs[each], tolerance=theirs.abs().max())
