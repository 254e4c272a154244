"""Wherever the weights live, the logits are transformers'."""

import re

import pytest
import torch

from engine import WorkerError
from engine.models.llama import Llama
from engine.plugin import Architecture, Wrapper, traits
from engine.testing.samples import load_reference
from engine_offload import experts
from engine_offload.kernels import load_kernels
from engine_offload.options import GIB
from engine_offload.pool import Pool
from tests.formats.helpers import PROMPTS
from tests.formats.samples import SAMPLES, gptq_sample, is_projection, model_of
from tests.lora.helpers import ATTENTION, adapt_each_expert, assert_mixed_batch_matches, tuned
from tests.offload.helpers import ALL, SMALL, gib_for, open_guarded, plan_of
from tests.support.families import tiny_family
from tests.support.plugins.inline import feature, plugin
from tests.support.reference import assert_matches, reported_logprobs
from tests.support.tiny import GRAPHS, generate, open_engine, random_prompts, scored, tokens_of

PARAMS = scored(5, prompt_logprobs=-1)
EVERY_TRAIT = frozenset({traits.GRAPH_SAFE, traits.PREFIX_SAFE, traits.REPLAY_SAFE})


def test_act_order_gives_equal_logits_with_none_half_and_all_offloaded(device, tmp_path):
    sample, results = gptq_sample(tmp_path, model_of(num_hidden_layers=3), desc_act=True), []
    for share in (0, 0.5, 1):
        with open_guarded(sample.model, device, cpu_offload_gb=gib_for(sample.model, share)) as llm:
            for _ in range(2):
                outputs = generate(llm, PROMPTS, PARAMS)
                results.append(torch.cat([reported_logprobs(each)[0] for each in outputs]))
        assert bool(llm.plan.offloaded_bytes) == bool(share)
    assert_matches(load_reference(sample.reference), outputs)
    assert all(each.equal(results[0]) for each in results)


@pytest.mark.parametrize("share", [0.07, 0.12, 0.3, 0.55, 0.83])
def test_a_budget_that_ends_in_the_middle_of_a_layer(share, deep, device):
    gib = gib_for(deep.path, share)
    with open_guarded(deep.path, device, cpu_offload_gb=gib) as llm:
        assert_matches(deep.model, generate(llm, PROMPTS, PARAMS))
    largest_site = 2 * 136 * 96 * 4
    assert gib * GIB - largest_site < llm.plan.offloaded_bytes <= gib * GIB
    assert GRAPHS[device] in llm.plan.features


@pytest.mark.parametrize(("share", "cache_gb"), [(0.3, 0), (0.7, 0), (1, 0), (1, 0.001), (1, 1)])
def test_experts_are_fetched_for_few_tokens_and_streamed_for_many(share, cache_gb, moe, device):
    options = {"cpu_offload_gb": gib_for(moe.path, share), "expert_cache_gb": cache_gb}
    with open_guarded(moe.path, device, **options) as llm:
        before = llm.get_counters()
        # Prompts that arrive while others decode take the slots that those had cached.
        prompts = random_prompts(1, 40, 3, 1, 70, 2, 9)
        assert_matches(moe.model, generate(llm, prompts, [scored(3 + 2 * n) for n in range(len(prompts))]))
        assert llm.get_counters()["expert_misses"] > before["expert_misses"]


@pytest.mark.parametrize("skipped", ["gate_proj", "down_proj"])
def test_a_wrapper_may_skip_one_of_a_layers_two_sites(skipped, moe, device):
    def wrap(site):
        if site.kind != "grouped" or not site.segments[0].module.name.endswith(skipped):
            return None
        stand_in = site.product([each.copy_to_device() for each in site.weights])
        return Wrapper("skipping", 0, lambda inner, x, batch: stand_in(x, batch))

    skipping = plugin("Skipping", feature("skipping", traits=EVERY_TRAIT), engine_wrap_site=wrap)
    with open_guarded(moe.path, device, [skipping], cpu_compute_share=0.4) as llm:
        assert_matches(moe.model, generate(llm, PROMPTS, PARAMS))


def test_a_layers_two_sites_may_share_a_pool(device, tmp_path):
    """Fetching early for the second would evict what the first has yet to read."""

    def is_chosen(module):
        return is_projection(module) and not module.endswith("w3")

    model = model_of(
        "mixtral", hidden_size=128, intermediate_size=128, num_local_experts=7, num_experts_per_tok=4
    )
    sample = SAMPLES["awq"](tmp_path, model, is_chosen=is_chosen)
    with open_engine(sample.model, device=device, cpu_offload_gb=ALL, **SMALL) as llm:
        assert_matches(load_reference(sample.reference), generate(llm, [[7]], scored(9)))


def test_a_cache_that_holds_every_expert_stops_missing(moe, device):
    with open_guarded(moe.path, device, expert_cache_gb=1, enable_prefix_caching=False) as llm:
        generate(llm, [[7]], scored(9))
        before = llm.get_counters()
        assert_matches(moe.model, generate(llm, [[7]], scored(9)))
        gained = {name: count - before[name] for name, count in llm.get_counters().items()}
    steps, layers, sites, top_k = 9, 3, 2, 3
    assert (gained["expert_hits"], gained["expert_misses"]) == (steps * layers * sites * top_k, 0)
    # Tensors are padded to whole cache lines.
    assert gained["streamed_bytes"] == pytest.approx(
        steps * llm.plan.host_weights.host_bytes["layers"], rel=0.01
    )


@pytest.mark.parametrize("name", SAMPLES)
def test_some_experts_and_projections_left_dense(name, device, tmp_path):
    def is_chosen(module):
        return is_projection(module) and not module.endswith(("k_proj", "experts.1.w1", "experts.3.w2"))

    sample = SAMPLES[name](tmp_path, model_of("mixtral"), is_chosen=is_chosen)
    base = load_reference(sample.reference)
    with open_guarded(sample.model, device, enable_lora=True) as llm:
        assert_mixed_batch_matches(llm, base, adapt_each_expert(tmp_path / "each", base, use_dora=True))


def test_layers_that_differ_in_their_experts_take_no_more_buffers_than_planned(device, tmp_path, monkeypatch):
    def is_chosen(module):
        return is_projection(module) and not re.search(r"layers\.(\d)\..*experts\.\1\.w2", module)

    sample, pools = (
        SAMPLES["awq"](tmp_path, model_of("mixtral", num_hidden_layers=2), is_chosen=is_chosen),
        [],
    )
    monkeypatch.setattr(experts, "Pool", lambda *given: pools.append(Pool(*given)) or pools[-1])
    parts = plan_of(sample.model, cpu_offload_gb=ALL).host_weights.host_bytes
    gib = (parts["embedding"] + parts["experts"]) / GIB
    with open_guarded(sample.model, device, cpu_offload_gb=gib) as llm:
        assert_matches(load_reference(sample.reference), generate(llm, PROMPTS, PARAMS))
    assert set(llm.plan.host_weights.host_bytes) == {"embedding", "experts"}
    assert (
        sum(each.nbytes for pool in pools for each in pool.tensors.values())
        <= llm.plan.host_weights.buffer_bytes
    )


def test_adapters_that_read_the_base_weights(deep, device, tmp_path):
    ends = ["embed_tokens", "lm_head"]
    adapters = [
        tuned(tmp_path / "dora", deep.model, target_modules=ATTENTION + ends, use_dora=True),
        tuned(tmp_path / "saved", deep.model, 1, target_modules=["v_proj"], modules_to_save=ends),
        tuned(tmp_path / "unchanged", deep.model, 2, target_modules=ends, save_embedding_layers=True),
    ]
    with open_guarded(deep.path, device, enable_lora=True, max_loras=2) as llm:
        assert_mixed_batch_matches(llm, deep.model, *adapters)


def test_gemma_2_with_the_options_of_a_16_gb_card(device, tmp_path):
    """Adapters' buffers must not take their device from the offloaded weights."""
    tiny = tiny_family(tmp_path / "base", "gemma2", stored_dtype=torch.bfloat16, max_position_embeddings=4096)
    adapter, (prompt,) = tuned(tmp_path / "adapter", tiny.model, r=64, lora_alpha=64), random_prompts(70)
    options = {
        "tensor_parallel_size": 1,
        "enforce_eager": True,
        "max_model_len": 3201,
        "enable_prefix_caching": True,
        "gpu_memory_utilization": 0.9,
        "cpu_offload_gb": 8,
        "swap_space": 0,
        "enable_lora": True,
        "max_lora_rank": 64,
        "num_gpu_blocks_override": 256,
    }
    with open_guarded(tiny.path, device, **options) as llm:
        assert_mixed_batch_matches(llm, tiny.model, adapter)
    assert set(llm.plan.host_weights.host_bytes) == {"layers"}, "the embedding is also the head"

    found = []
    for gib in (8, 0):
        with open_guarded(tiny.path, device, **options | {"dtype": "bfloat16", "cpu_offload_gb": gib}) as llm:
            found.append(llm.generate([prompt], PARAMS, lora_request=adapter.request)[0].outputs)
    assert found[0] == found[1]


def test_a_worker_in_its_own_process(moe, device):
    options = {"cpu_offload_gb": ALL, "distributed_executor_backend": "mp", **SMALL}
    with open_engine(moe.path, device=device, **options) as llm:
        assert_matches(moe.model, generate(llm, PROMPTS, PARAMS))
        assert llm.get_counters()["streamed_bytes"] > llm.plan.offloaded_bytes > 0.8 * llm.plan.weight_bytes


def test_the_reference_kernels(moe, device):
    with open_guarded(moe.path, device, kernels="torch") as llm:
        assert_matches(moe.model, generate(llm, PROMPTS, PARAMS))


def test_a_model_that_uses_its_layers_twice_out_of_order_and_on_more_rows(tiny, device):
    class Shuffled(Llama):
        def forward(self, token_ids, batch):
            x = self.embed(token_ids, batch)
            for layer in (1, 0, 0, 1, 0):
                x = x + self.mlps[layer](x, batch)
            return x + self.mlps[1](x.repeat(9, 1), batch)[: len(x)]

        def make_mlp(self, block_name, layer):
            vars(self).setdefault("mlps", []).append(super().make_mlp(block_name, layer))
            return self.mlps[-1]

    def build(config, builder):
        return Shuffled(tiny.model.config, builder)

    shuffled = Architecture(
        name="shuffled", class_names=("LlamaForCausalLM",), traits=EVERY_TRAIT, build=build
    )
    options = {
        "plugins": [plugin("Shuffling", engine_architectures=lambda: [shuffled])],
        "hf_overrides": {"model_type": "shuffled"},
    }
    found = []
    for gib in (0, ALL):
        with open_guarded(tiny.path, device, cpu_offload_gb=gib, **options) as llm:
            found.append([each.outputs for each in generate(llm, PROMPTS, scored(5))])
    assert llm.plan.architecture == "shuffled"
    assert found[0] == found[1]
    for share in (0.5, 1):
        with open_guarded(tiny.path, device, cpu_compute_share=share, **options) as llm:
            shared = generate(llm, PROMPTS, scored(5))
            assert llm.get_counters()["cpu_bytes"]
        assert tokens_of(shared) == [each.token_ids for (each,) in found[0]]


@pytest.mark.parametrize("model", ["deep", "moe"])
def test_a_forward_that_breaks_off_leaves_no_trace(model, device, request):
    tiny, faults = request.getfixturevalue(model), []

    def fail_once(inner, state, batch):
        if faults:
            raise faults.pop()
        return inner(state, batch)

    def wrap(scope):
        return Wrapper("fragile", 0, fail_once) if scope.name.endswith("layers.2") else None

    fragile = plugin("Fragile", feature("fragile", traits=EVERY_TRAIT), engine_wrap_forward=wrap)
    with open_guarded(tiny.path, device, [fragile], max_num_batched_tokens=600, expert_cache_gb=1) as llm:
        generate(llm, [[7]], scored(9))
        faults.append(RuntimeError("out of something"))
        # Too long for a graph, which would not run the wrapper. The next step is a graph's again.
        with pytest.raises(WorkerError, match="out of something"):
            generate(llm, random_prompts(200, 200, 200), PARAMS)
        assert_matches(tiny.model, generate(llm, [[7]], scored(9)))


def test_experts_that_were_admitted_but_never_copied_are_no_hits(moe, device, monkeypatch):
    with open_guarded(moe.path, device, enforce_eager=True) as llm:
        with monkeypatch.context() as patch, pytest.raises(WorkerError, match="ZeroDivisionError"):
            patch.setattr(load_kernels(llm.plan.kernels), "copy_rows", lambda *given: 1 / 0)
            generate(llm, [[7]], scored(1))
        assert_matches(moe.model, generate(llm, [[7]], scored(3)))
