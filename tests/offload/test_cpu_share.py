"""The CPU multiplies some of the host's weights, and the logits are still transformers'."""

import threading

import psutil
import pytest
import torch

from engine import OptionError, WorkerError
from engine.plugin import Wrapper
from engine.testing.samples import load_reference
from engine_offload import arrangement, pool, store
from engine_offload.cpu import handover, processor, rates, threads
from engine_offload.cpu.processor import LinearProduct
from engine_offload.options import GIB
from tests.formats.helpers import PROMPTS
from tests.formats.samples import SAMPLES, gptq_sample, is_projection, model_of
from tests.gguf_files.writing import gguf_sample
from tests.lora.helpers import adapt_each_expert, assert_mixed_batch_matches, tuned
from tests.offload.helpers import ALL, SMALL, open_guarded, plan_of
from tests.offload.test_locking import Limited
from tests.offload.test_logits import EVERY_TRAIT
from tests.support.plugins.inline import feature, plugin
from tests.support.reference import assert_matches, reported_logprobs
from tests.support.tiny import GRAPHS, generate, open_engine, random_prompts, scored

# As sequences end, steps of every small size follow one another, and prompts come between them.
STAGGERED = random_prompts(1, 40, 3, 1, 7, 2, 9, 1, 33), [scored(2 + 2 * n) for n in range(9)]


def gains(llm, prompts, params):
    """The outputs, and what they added to the counters."""
    before, outputs = llm.get_counters(), generate(llm, prompts, params)
    return outputs, {name: count - before[name] for name, count in llm.get_counters().items()}


def squad_threads():
    return [thread for thread in threading.enumerate() if thread.name == "engine-squad"]


@pytest.mark.parametrize(("share", "eager"), [(0.3, False), (0.6, True), (1, False)])
@pytest.mark.parametrize("model", ["deep", "moe"])
def test_steps_of_every_size_with_a_fixed_share(model, share, eager, device, request):
    tiny, options = request.getfixturevalue(model), {"enforce_eager": eager, "max_num_seqs": 7}
    with open_guarded(tiny.path, device, cpu_compute_share=share, **options) as llm:
        assert_matches(tiny.model, generate(llm, *STAGGERED))
        _, gained = gains(llm, [[7]], scored(9))
    found = gained["cpu_bytes"] / (gained["cpu_bytes"] + gained["streamed_bytes"])
    assert found == pytest.approx(share, abs=0.1)
    assert llm.plan.host_weights.cpu_shares[1] == pytest.approx(found, abs=0.05)
    assert (GRAPHS[device] in llm.plan.features) != eager


def test_a_larger_step_streams_everything(deep, device):
    with open_guarded(deep.path, device, cpu_compute_share=1, enable_prefix_caching=False) as llm:
        _, gained = gains(llm, random_prompts(9), scored(1))
    assert gained["cpu_bytes"] == 0
    assert gained["streamed_bytes"] == pytest.approx(llm.plan.host_weights.host_bytes["layers"], rel=0.01)


@pytest.mark.parametrize("name", SAMPLES)
def test_every_format_with_adapters_and_some_weights_left_dense(name, device, tmp_path):
    def is_chosen(module):
        return is_projection(module) and not module.endswith(("k_proj", "0.block_sparse_moe.experts.1.w1"))

    sample = SAMPLES[name](tmp_path, model_of("mixtral"), is_chosen=is_chosen)
    base = load_reference(sample.reference)
    with open_guarded(sample.model, device, enable_lora=True, cpu_compute_share=0.6) as llm:
        assert_mixed_batch_matches(llm, base, adapt_each_expert(tmp_path / "each", base))
        _, gained = gains(llm, [[7]], scored(3))
    assert gained["cpu_bytes"] and gained["expert_misses"]


@pytest.mark.parametrize("kind", ["act-order", "blocks"])
def test_reordered_columns_and_parts_of_several_types_are_all_the_cpus(kind, device, tmp_path):
    if kind == "blocks":
        sample = gguf_sample(tmp_path, ("Q4_0", "Q8_0"))
    else:
        sample = gptq_sample(tmp_path, model_of(num_hidden_layers=2), desc_act=True)
    with open_guarded(sample.model, device, cpu_compute_share=1) as llm:
        assert_matches(load_reference(sample.reference), generate(llm, PROMPTS, scored(5)))
    assert llm.plan.host_weights.cpu_shares == dict.fromkeys([1, 2, 4, 8], 1)


def test_in_16_bits_the_cpu_may_round_activations_but_stays_near(device, tmp_path):
    sample, found = gguf_sample(tmp_path, ("Q4_0", "Q8_0")), []
    for dtype, share in ("float32", 0), ("bfloat16", 1):
        # With fewer sequences, a GPU would pad this step to a size at which the CPU has no share.
        with open_guarded(sample.model, device, dtype=dtype, cpu_compute_share=share, max_num_seqs=8) as llm:
            (output,), gained = gains(llm, random_prompts(8), scored(1, prompt_logprobs=-1))
            found.append(reported_logprobs(output)[0])
    assert gained["cpu_bytes"] > 0.9 * llm.plan.host_weights.host_bytes["layers"]
    assert (found[1] - found[0]).norm() < 0.05 * (found[0] - found[0].mean()).norm()


def test_hits_stay_on_the_device_and_what_the_cpu_took_is_not_cached(moe, device):
    options = {"expert_cache_gb": 1, "enable_prefix_caching": False, "cpu_compute_share": 0.4}
    parts = plan_of(moe.path, cpu_offload_gb=ALL).host_weights.host_bytes
    gib = (parts["embedding"] + parts["experts"]) / GIB
    with open_guarded(moe.path, device, cpu_offload_gb=gib, **options) as llm:
        rounds = [gains(llm, [[7]], scored(9)) for _ in range(4)]
    for outputs, _ in rounds:
        assert_matches(moe.model, outputs)
    first, second, _, last = (gained for _, gained in rounds)
    assert first["cpu_bytes"] and second["expert_misses"]
    assert (last["cpu_bytes"], last["expert_misses"]) == (0, 0)


@pytest.mark.parametrize("cpu_seconds", [1e-5, 1])
def test_auto_follows_the_measured_rates(cpu_seconds, moe, device, monkeypatch):
    def time_beside_link(self, trials):
        real = measure(self, trials)
        assert (
            min(real.cpu_seconds.values()) > 0
            and 0 < real.link_bytes_per_second <= self.link_bytes_per_second
        )
        self.link_bytes_per_second = 1e9
        seconds = {trial.kind: cpu_seconds * (1 + trial.nbytes / 1e4) for trial in trials}
        return rates.Timings(seconds, real.cpu_bytes_per_second, self.link_bytes_per_second)

    measure = rates.Stopwatch.time_beside_link
    monkeypatch.setattr(rates.Stopwatch, "time_beside_link", time_beside_link)
    monkeypatch.setattr(rates, "_MOST_ROUNDS", 2)
    monkeypatch.setattr(arrangement, "_pays_to_measure", lambda site, target: True)
    monkeypatch.setattr(processor, "count_threads", lambda: 2)
    with open_engine(moe.path, device=device, cpu_offload_gb=ALL, **SMALL) as llm:
        outputs, gained = gains(llm, *STAGGERED)
        assert_matches(moe.model, outputs)
        is_fast = cpu_seconds < 1
        assert bool(gained["cpu_bytes"]) == bool(squad_threads()) == is_fast
    assert not squad_threads()
    assert 0.2 < llm.plan.host_weights.cpu_share(1) < 0.7 if is_fast else not llm.plan.host_weights.cpu_shares
    assert "GB/s on 2 threads" in str(llm.plan) and ("would gain too little" in str(llm.plan)) != is_fast


def test_auto_measures_nothing_for_a_tiny_model(deep, device, monkeypatch):
    monkeypatch.setattr(store.Store, "_share_with_cpu", lambda *given: pytest.fail("the CPU was asked"))
    with open_engine(deep.path, device=device, cpu_offload_gb=ALL, **SMALL) as llm:
        assert "cpu_compute" in llm.plan.features and not llm.plan.host_weights.cpu_shares
    assert ("none, because no weight is worth" in str(llm.plan)) == (device != "cpu")


@pytest.mark.parametrize("limit", [9, 0])
def test_weights_need_no_locked_memory_but_activations_do(limit, moe, device, monkeypatch):
    class Sparing(Limited):
        """What has been unlocked may be locked again."""

        def unlock(self, region):
            super().unlock(region)
            self.limit = self.asked + 1

    lockers = []
    monkeypatch.setattr(store, "locker_for", lambda on: lockers.append(Sparing(on, limit)) or lockers[-1])
    with open_engine(moe.path, device=device, cpu_offload_gb=ALL, cpu_compute_share=0.5, **SMALL) as llm:
        outputs, gained = gains(llm, PROMPTS, scored(5))
    assert_matches(moe.model, outputs)
    assert "page_locking" in llm.plan.fallbacks and not lockers[0].locked
    assert bool(gained["cpu_bytes"]) == bool(limit) != ("none, because no memory could be" in str(llm.plan))


def test_a_driver_that_cannot_signal_the_cpu_only_costs_the_share(moe, device, monkeypatch):
    def refuse(*given):
        raise handover.HandoverError("the driver would not")

    monkeypatch.setattr(handover._PlainCalls, "join", refuse)
    monkeypatch.setattr(handover._StreamSignals, "_enqueue", refuse)
    with open_engine(moe.path, device=device, cpu_offload_gb=ALL, cpu_compute_share=0.5, **SMALL) as llm:
        assert not squad_threads()
        assert_matches(moe.model, generate(llm, PROMPTS, scored(3)))
    assert "none, because the driver would not" in str(llm.plan)


@pytest.mark.parametrize("fault", [ZeroDivisionError, KeyboardInterrupt])
def test_a_forward_that_breaks_off_with_a_job_under_way_leaves_no_trace(fault, moe, device, monkeypatch):
    def fail(self):
        raise fault

    with open_guarded(moe.path, device, cpu_compute_share=0.5, enforce_eager=True) as llm:
        with monkeypatch.context() as patch, pytest.raises((WorkerError, KeyboardInterrupt)):
            patch.setattr(pool.CachedStack, "fetch", fail)
            generate(llm, [[7]], scored(1))
        assert_matches(moe.model, generate(llm, PROMPTS, scored(3)))


@pytest.mark.parametrize("num_tokens", [1, 8])
def test_a_forward_that_skips_every_host_site_costs_nothing(num_tokens, moe, device):
    def wrap(site):
        def call(inner, x, batch):
            return stand_in(x, batch) if is_skipping else inner(x, batch)

        if not site.is_on_host or site.kind == "embedding":
            return None
        stand_in = site.product([each.copy_to_device() for each in site.weights])
        return Wrapper("skipping", 0, call)

    skipping, is_skipping = (
        plugin("Skipping", feature("skipping", traits=EVERY_TRAIT), engine_wrap_site=wrap),
        False,
    )
    with open_guarded(moe.path, device, [skipping], cpu_compute_share=0.5, enforce_eager=True) as llm:
        for is_skipping in (True, False):
            outputs, gained = gains(llm, random_prompts(num_tokens, seed=is_skipping), scored(3))
            assert_matches(moe.model, outputs)
            assert [bool(gained[name]) for name in ("cpu_bytes", "streamed_bytes")] == [not is_skipping] * 2


def test_the_guard_catches_a_result_that_is_read_too_early(deep, monkeypatch):
    def apply(self, x, batch):
        self.x[: len(x)] = x
        wait, out = self.handover.start(self.job), self.out[: len(x)].clone()
        wait()
        return out

    monkeypatch.setattr(LinearProduct, "apply", apply)
    with (
        pytest.raises(AssertionError, match="not finite"),
        open_guarded(deep.path, cpu_compute_share=0.5) as llm,
    ):
        assert_matches(deep.model, generate(llm, [[7]], scored(2)))


@pytest.mark.parametrize("layout", ["tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"])
def test_each_rank_has_a_share(layout, moe, device, tmp_path):
    options = {layout: 2, "cpu_offload_gb": ALL, "cpu_compute_share": 0.6, "enable_lora": True, **SMALL}
    with open_engine(moe.path, device="cpu" if device == "cpu" else "cuda:0,0", **options) as llm:
        assert_mixed_batch_matches(llm, moe.model, tuned(tmp_path, moe.model))
        assert gains(llm, [[7]], scored(2))[1]["cpu_bytes"]
    shares = [rank.host_weights.cpu_shares[1] for rank in llm.plan.ranks]
    assert min(shares) > 0
    assert llm.plan.host_weights.cpu_shares[1] == pytest.approx(sum(shares) / 2, abs=0.05)


def test_the_plan_shows_the_share_before_loading(deep):
    def line(**options):
        plan = str(plan_of(deep.path, cpu_offload_gb=ALL, **options))
        return next((each for each in plan.splitlines() if each.startswith("CPU's share")), None)

    assert "25% for 1 token, 25% for 2, 25% for 4, 25% for 8; as asked" in line(cpu_compute_share=0.25)
    assert line(cpu_compute_share=0) is None
    assert "cpu_compute" not in plan_of(deep.path, cpu_offload_gb=ALL, cpu_compute_share=0).features
    assert "cpu_compute" not in plan_of(deep.path, cpu_compute_share=0.5).features


@pytest.mark.parametrize("value", [-0.1, 1.5, "half", True, float("nan")])
def test_a_bad_share_is_refused(value, deep):
    with pytest.raises(OptionError, match=r"cpu_compute_share: should be a number from 0 to 1, .* or 'auto'"):
        plan_of(deep.path, cpu_offload_gb=ALL, cpu_compute_share=value)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 12),
        ({"cpu.max": "max 100000"}, 12),
        ({"cpu.max": "450000 100000"}, 3),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 12),
        ({"cpu/cpu.cfs_quota_us": "800000", "cpu/cpu.cfs_period_us": "100000"}, 6),
    ],
)
def test_the_threads_keep_within_a_containers_quota(files, expected, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(threads, "_CGROUP", tmp_path)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda process: list(range(16)))
    assert threads.count_threads() == expected
