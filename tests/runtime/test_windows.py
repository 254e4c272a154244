"""A windowed layer's cache takes what its window needs."""

import itertools
import random

import pytest

from engine import InsufficientMemoryError
from engine.bench.shapes import model_for
from engine.loading.core_plugin import create_host
from engine.loading.paging import CacheShape, DeclaredCache, group_caches, lay_out_pages
from engine.loading.planner import draw_up
from engine.runtime.staging import Shape, Staging
from tests.support.families import tiny_family
from tests.support.reference import assert_idle, assert_matches, poison_pool, scheduler_of
from tests.support.tiny import generate, open_engine, random_prompts, scored

SMALL = {"block_size": 4, "max_num_batched_tokens": 24, "max_model_len": 256}


@pytest.mark.parametrize(("family", "num_blocks"), [("mistral", 12), ("gemma3_text", 25), ("phi3", 17)])
@pytest.mark.parametrize("overlaps", [False, True])
def test_the_least_pool_serves_sequences_far_longer_than_itself(
    family, num_blocks, overlaps, device, tmp_path
):
    tiny, options = tiny_family(tmp_path, family), SMALL | {"device": device, "async_scheduling": overlaps}
    with pytest.raises(InsufficientMemoryError, match=f"needs {num_blocks} blocks"):
        open_engine(tmp_path, num_gpu_blocks_override=num_blocks - 1, **options)
    with open_engine(tmp_path, num_gpu_blocks_override=num_blocks, **options) as llm:
        poison_pool(llm)
        outputs = generate(llm, random_prompts(3, 5, 9, 30, 215), scored(40, logprobs=9))
        assert scheduler_of(llm).num_preemptions > 0
        assert_idle(llm)
    assert [len(output.outputs[0].token_ids) for output in outputs] == [40] * 5
    assert_matches(tiny.model, outputs)


def test_the_longest_tables_that_chunks_in_flight_give(device, tmp_path, monkeypatch):
    tiny, sizes, fill = tiny_family(tmp_path, "mistral", sliding_window=41), [], Staging.fill
    monkeypatch.setattr(Staging, "fill", lambda *given: sizes.append(len(given[1].pages)) or fill(*given))
    options = SMALL | {"max_num_seqs": 4, "max_num_batched_tokens": 48, "long_prefill_token_threshold": 12}
    with open_engine(tmp_path, device=device, async_scheduling=True, **options) as llm:
        assert llm.plan.blocks_needed(256) == 14
        assert_matches(tiny.model, generate(llm, random_prompts(*[200] * 4), scored(2)))
        room = len(llm._front.loop.replicas[0].worker.runner._staging.view(Shape.largest(48)).pages)
    assert 4 * 14 < max(sizes) <= room


def test_gemma_3_at_full_context_takes_a_fifth_of_what_full_layers_would():
    options = {"load_format": "dummy", "device": "cpu", "kv_cache_memory_bytes": 2**30}
    narrow = {"hidden_size": 32, "intermediate_size": 8, "head_dim": 8}
    with model_for("gemma-3-27b") as model:
        windowed, full = (
            draw_up(create_host(), {"model": model, "hf_overrides": narrow | more, **options}).plan
            for more in ({}, {"sliding_window": None})
        )
    assert (windowed.max_model_len, full.max_model_len) == (131072, full.kv_tokens)
    assert windowed.block_bytes == full.block_bytes
    assert windowed.blocks_needed(131072) == -(-(10 * 8192 + 52 * (64 + 64 + 1)) // 62)
    assert "52 of 62 layers keep the last 1,024 tokens" in str(windowed)


@pytest.mark.parametrize("seed", range(40))
def test_every_layer_has_a_place_of_its_own_shape_in_its_own_group(seed):
    rng = random.Random(seed)
    shapes = [CacheShape(2, 8), CacheShape(1, 32), CacheShape(1, 24)][: rng.randint(1, 3)]
    pattern = [(rng.choice(shapes), rng.choice([None, 5, 9, 99])) for _ in range(4)]
    layers = list(itertools.islice(itertools.cycle(pattern), rng.randint(3, 30)))
    edges = [0, *sorted(rng.sample(range(1, len(layers)), seed % 3)), len(layers)]
    stages = [
        {
            layer: DeclaredCache(layer, *layers[layer][0], layers[layer][1], None)
            for layer in range(start, stop)
        }
        for start, stop in itertools.pairwise(edges)
    ]
    groups = group_caches([caches.values() for caches in stages], block_size=4, max_len=99)
    windows = [group.window for group in groups for _ in range(group.pages_per_block)]
    for caches in stages:
        paging = lay_out_pages(caches, {layer: layers[layer][0] for layer in caches}, groups)
        cells = [
            (place.table, place.lane, column)
            for place in paging.places.values()
            for column in range(paging.lanes[place.lane])[place.offset :][: place.shape.width]
        ]
        assert len(set(cells)) == sum(layers[layer][0].width for layer in caches)
        for layer, place in paging.places.items():
            assert place.shape == layers[layer][0]
            assert windows[place.table] == (None if caches[layer].window == 99 else caches[layer].window)
        if len(shapes) == 1 and 1 in (len(stages), len(groups)):
            assert paging.values_per_token == len(caches) * 2 * 2 * 8
