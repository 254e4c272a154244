"""What goes where, for published shapes on cards that need not be there."""

import itertools
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine import InsufficientMemoryError, OptionError, PluginError
from engine.bench.shapes import model_for
from engine.cli.main import main
from engine.loading import seats
from engine.loading.core_plugin import create_host
from engine.loading.planner import draw_up
from engine.plugin import Placement, Room, WeightStore, traits
from engine_offload.options import GIB
from engine_offload.policy import Policy
from tests.formats.helpers import PROMPTS
from tests.offload.helpers import ALL, SMALL, open_guarded, plan_of
from tests.support.plugins.inline import feature, plugin
from tests.support.reference import assert_matches
from tests.support.tiny import generate, open_engine, scored

AQLM = {"hf_overrides": {"quantization_config": {"quant_method": "aqlm"}}}
GGUF = {"quantization": "gguf"}
TOO_LARGE = [
    ("llama-3-8b", {"gpu_memory": "8GiB"}),
    ("gemma-2-9b", {"enable_lora": True, "max_lora_rank": 64, "max_model_len": 3201}),
    ("llama-3-70b", {**AQLM, "max_model_len": 8192, "enable_lora": True}),
    ("mixtral-8x7b", {**GGUF, "expert_cache_gb": 4}),
    ("mixtral-8x7b", {"gpu_memory": "9GiB", "kv_cache_memory_bytes": "1GiB"}),
]


def imagine(shape, plugins=(), **options):
    with model_for(shape) as model:
        values = {"model": model, "load_format": "dummy", "gpu_memory": "16GiB", **options}
        return draw_up(create_host(plugins), values, may_imagine=True)


@pytest.mark.parametrize(("shape", "options"), TOO_LARGE)
def test_a_refusal_names_a_value_that_fits_and_auto_moves_just_enough(shape, options, no_weights_read):
    with pytest.raises(InsufficientMemoryError, match="set cpu_offload_gb=") as refusal:
        imagine(shape, **options)
    wanted = options.get("max_model_len", 4096)
    assert imagine(shape, **options, **advice_in(refusal)).plan.max_model_len >= wanted

    auto = imagine(shape, **options, cpu_offload_gb="Auto")
    plan, largest = auto.plan, max(site.nbytes for site in auto.placement.sites if site.kind != "embedding")
    assert plan.max_model_len >= wanted and plan.device_bytes < auto.settings.core.gpu_memory
    same = {**options, "max_model_len": wanted, "max_num_batched_tokens": plan.max_num_batched_tokens}
    with pytest.raises(InsufficientMemoryError):
        imagine(shape, **same, cpu_offload_gb=(plan.offloaded_bytes - largest) / GIB)


def test_auto_leaves_a_model_that_fits_alone():
    auto, usual = (imagine("llama-3.2-1b", cpu_offload_gb=gib).plan for gib in ("auto", 0))
    assert (auto.host_weights, auto.num_blocks, auto.max_model_len) == (
        None,
        usual.num_blocks,
        usual.max_model_len,
    )


def advice_in(refusal):
    """The first way out, as options."""
    first = re.search(r"To run, (.*?)(, or |$)", str(refusal.value))[1]
    return {name: json.loads(value) for name, value in re.findall(r"(\w+)=(\d+(?:\.\d+)?)", first)}


@pytest.mark.parametrize("held_gib", [0.2, 1])
def test_a_worker_whose_card_is_partly_in_use_names_a_value_that_fits(held_gib):
    def start(**options):
        blueprint = imagine("llama-3-8b", gpu_memory="12GiB", max_model_len=8192, **options)
        free_bytes = blueprint.fitter.hardware.most_free_bytes - int(held_gib * GIB)
        return blueprint.plan, blueprint.fitter.refit(blueprint.plan, free_bytes).plan

    with pytest.raises(InsufficientMemoryError) as on_an_empty_card:
        start()
    with pytest.raises(InsufficientMemoryError) as in_the_worker:
        start(**advice_in(on_an_empty_card))
    planned, found = start(**advice_in(in_the_worker))
    assert (planned.max_num_batched_tokens, found.max_num_batched_tokens) == (4096, 2048)


@pytest.mark.parametrize(("shape", "options"), TOO_LARGE)
def test_a_worker_with_an_empty_card_keeps_the_plan(shape, options):
    blueprint = imagine(shape, **options, cpu_offload_gb="auto")
    assert (
        blueprint.fitter.refit(blueprint.plan, blueprint.fitter.hardware.most_free_bytes).plan
        == blueprint.plan
    )


@pytest.mark.parametrize(
    ("shape", "options"),
    [("gemma-2-9b", {"gpu_memory": "6GiB"}), ("llama-3-70b", {"gpu_memory": "8GiB", "max_model_len": 4096})],
)
def test_where_offload_alone_would_not_do_a_shorter_context_is_named_with_it(shape, options):
    with pytest.raises(InsufficientMemoryError) as refusal:
        imagine(shape, **options)
    assert imagine(shape, **options | advice_in(refusal)).plan.max_model_len == 2048


@pytest.mark.parametrize("cache_gb", [14, 1e308])
def test_a_cache_that_leaves_no_room_is_named(cache_gb):
    with pytest.raises(InsufficientMemoryError, match="To run, unset expert_cache_gb and set") as refusal:
        imagine("mixtral-8x7b", **GGUF, cpu_offload_gb="auto", expert_cache_gb=cache_gb)
    assert imagine("mixtral-8x7b", **GGUF, **advice_in(refusal)).plan.host_weights


def test_offload_is_not_advised_where_it_would_be_refused():
    rival = plugin("Rival", feature("rival", traits=frozenset({traits.PLACES_WEIGHTS})))
    with pytest.raises(InsufficientMemoryError) as refusal:
        imagine("llama-3-8b", [rival], gpu_memory="12GiB")
    assert "cpu_offload_gb" not in str(refusal.value)


def test_offloading_more_never_shortens_the_context():
    plans = [imagine("llama-3-8b", gpu_memory="12GiB", cpu_offload_gb=n / 5).plan for n in range(36, 43)]
    lengths = [plan.max_model_len for plan in plans]
    assert lengths == sorted(lengths)
    assert {plan.max_num_batched_tokens for plan in plans} == {2048, 4096}


def test_a_card_without_a_unit_is_refused():
    with pytest.raises(OptionError, match="as in 16GiB"):
        imagine("llama-3-8b", gpu_memory="16")


def test_no_value_is_named_where_none_would_do():
    for gib in (0, "auto"):
        with pytest.raises(InsufficientMemoryError) as refusal:
            imagine("llama-3-70b", gpu_memory="4GiB", cpu_offload_gb=gib)
        assert "cpu_offload_gb" not in str(refusal.value)


@pytest.fixture(scope="module")
def outlines():
    return [imagine(shape, **GGUF, gpu_memory="80GiB").outline for shape in ("llama-3-8b", "mixtral-8x7b")]


@settings(max_examples=40)
@given(st.integers(0, 1), st.floats(0, 30))
def test_asking_for_some_bytes_takes_about_that_many(outlines, index, gib):
    outline, policy = outlines[index], Policy(outlines[index], Room(0, 0), 0)
    placement, movable = policy.within(gib), policy.within(ALL)
    largest = max(site.nbytes for site in movable.sites)
    assert min(gib * GIB, movable.host_bytes) - largest < placement.host_bytes <= gib * GIB
    assert 0 <= placement.buffer_bytes <= min(placement.host_bytes, 3 * largest)
    assert {site.kind for site in set(outline.sites) - set(movable.sites)} <= {"head", "router"}


def test_what_costs_a_step_least_goes_first_and_is_spread_among_the_layers(outlines):
    dense, moe = (Policy(outline, Room(0, 0), 0) for outline in outlines)
    assert [site.kind for site in dense.within(0.29).sites] == ["embedding"]
    assert {site.kind for site in moe.within(13).sites} == {"embedding", "grouped"}
    for sites, last_name in ((dense.within(2.8).sites, "gate_proj"), (moe.within(7).sites, "w1")):
        layers = [int(site.name.split(".")[2]) for site in sites if site.name.endswith(last_name)]
        assert 4 < len(layers) < 16
        assert max(b - a for a, b in itertools.pairwise([-1, *layers, 32])) <= 2 * 32 / len(layers)


def test_the_default_budget_grows_where_the_link_would_leave_the_card_idle():
    def budget(shape, **options):
        return imagine(shape, **options).plan.max_num_batched_tokens

    assert budget("llama-3-8b", cpu_offload_gb=9) == 4096
    assert budget("llama-3-8b", cpu_offload_gb=9, max_num_batched_tokens=1000) == 1000
    assert budget("llama-3-70b", cpu_offload_gb="auto", **AQLM) == budget("llama-3.2-1b") == 2048


def test_the_plan_command_needs_no_card(capsys, no_weights_read):
    with model_for("llama-3-8b") as model:
        words = ["plan", model, "--load-format", "dummy", "--gpu-memory", "16GiB", "--cpu-offload-gb", "9.1"]
        assert main(words) == 0
        text = capsys.readouterr().out
        assert main([*words, "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["device"], plan["host_weights"]["host_bytes"]["embedding"]) == ("cuda:0", 128256 * 4096 * 2)
    parts = plan["host_weights"]["buffer_bytes"] + plan["activation_bytes"] + plan["kv_bytes"]
    assert plan["device_bytes"] == plan["weight_bytes"] - plan["offloaded_bytes"] + parts < 0.92 * 16 * GIB
    assert "net saving" in text
    assert f"{54e9 / plan['host_weights']['host_bytes']['layers']:.1f} over PCIe 5" in text


def capped(path, share):
    """Options for a CPU that has this share of the memory that the model needs."""
    return {"gpu_memory": int(share * plan_of(path).device_bytes)}


def test_auto_runs_within_a_cap(deep):
    options = capped(deep.path, 0.8)
    with open_guarded(deep.path, cpu_offload_gb="auto", **options) as llm:
        assert_matches(deep.model, generate(llm, PROMPTS, scored(3)))
    assert 0 < llm.plan.offloaded_bytes < plan_of(deep.path, cpu_offload_gb=ALL).offloaded_bytes
    assert llm.plan.device_bytes <= options["gpu_memory"]


def test_a_host_that_is_too_small_is_named_before_loading(monkeypatch, no_weights_read):
    def refusal(host_gib, gib):
        monkeypatch.setattr(seats, "available_host_bytes", lambda: host_gib * GIB)
        with model_for("llama-3-8b") as model, pytest.raises(InsufficientMemoryError) as caught:
            open_engine(
                model, **SMALL, load_format="dummy", dtype="auto", gpu_memory="8GiB", cpu_offload_gb=gib
            )
        return str(caught.value)

    assert re.search(
        r"13.9\d GiB of weights on the host.* 12.00 GiB is av.* set cpu_offload_gb=7", refusal(12, 20)
    )
    assert re.search(r"8.00 GiB is available there.* on a host with room", refusal(8, "auto"))


def test_a_cpu_is_not_told_to_offload_into_its_own_memory(monkeypatch, no_weights_read):
    monkeypatch.setattr(seats, "available_host_bytes", lambda: 12 * GIB)
    for gib in (0, 8, "auto"):
        with model_for("llama-3-8b") as model, pytest.raises(InsufficientMemoryError) as refusal:
            open_engine(model, load_format="dummy", dtype="auto", cpu_offload_gb=gib)
        assert "cpu_offload_gb" not in str(refusal.value)


@pytest.mark.parametrize("value", [-1, True, "lots", "nan", float("inf"), "8GiB", [8]])
def test_a_bad_value_is_told_both_kinds(value, tiny):
    with pytest.raises(OptionError, match=r"cpu_offload_gb: should be a number of GiB.* or 'auto'"):
        open_engine(tiny.path, cpu_offload_gb=value)


def test_a_store_gets_its_sites_in_the_order_of_its_placement(tiny):
    class Backwards(Placement, WeightStore):
        def open_store(self):
            return self

        def bind(self, sites):
            assert [site.segments[0].module.name for site in sites] == [site.name for site in self.sites]
            return [site.product(site.weights) for site in sites]

    backend = plugin(
        "Backend",
        feature("backwards", traits=frozenset({traits.PLACES_WEIGHTS})),
        engine_place_weights=lambda outline: Backwards("backwards", outline.sites[4:0:-1], 0),
    )
    with open_engine(tiny.path, plugins=[backend]) as llm:
        assert_matches(tiny.model, generate(llm, PROMPTS, scored(2)))
    assert llm.plan.host_weights.feature == "backwards"


@pytest.mark.parametrize(
    ("claimed", "message"),
    [((), "needs traits.PLACES_WEIGHTS"), ([traits.PLACES_WEIGHTS], "two sites share")],
)
def test_a_backend_that_breaks_the_contract_is_named(claimed, message, no_weights_read):
    everything = type("Everything", (Placement,), {"open_store": None})
    greedy = plugin(
        "Greedy",
        feature("greedy", traits=frozenset(claimed)),
        engine_place_weights=lambda outline: everything("greedy", outline.sites, 0),
    )
    with model_for("smollm2-135m") as model, pytest.raises(PluginError, match=f"Greedy.*{message}"):
        open_engine(model, load_format="dummy", plugins=[greedy])
