"""Options, memory, and what is refused or switched off before any weight is read."""

import json
from contextlib import suppress
from dataclasses import replace

import pytest

from engine import InsufficientMemoryError, OptionError, PluginError, UnsupportedError
from engine.bench.shapes import model_for
from engine.cli.main import main
from engine.errors import CheckpointError
from engine.loading import planner, seats
from engine.loading.core_plugin import create_host
from engine.loading.planner import draw_up, draw_up_ranks, plan_of
from engine.plugin import Settings
from engine_speculate.options import SpeculateOptions
from tests.support.families import tiny_family
from tests.support.plugins.seer import Seer

pytestmark = pytest.mark.usefixtures("no_weights_read")
SMALL_CARD = {"load_format": "dummy", "gpu_memory": "12GiB", "max_model_len": 8192}
SELF = {"method": "self"}
GIB = 2**30


@pytest.fixture(scope="module")
def large():
    with model_for("llama-3-8b") as folder:
        yield folder


@pytest.fixture(scope="module")
def small():
    with model_for("llama-3.2-1b") as folder:
        yield folder


def ranks_for(model, config, plugins=(), **options):
    values = {"model": model, "speculative_config": config, "cpu_offload_gb": "auto", **SMALL_CARD, **options}
    return draw_up_ranks(create_host(plugins), values, may_imagine=True)


def plan_for(*given, **options):
    return plan_of(ranks_for(*given, **options))


def refit(blueprint):
    """As a GPU's worker does."""
    return blueprint.fitter.refit(blueprint.plan, blueprint.fitter.hardware.most_free_bytes).plan


def config_of(**values):
    settings = Settings({"model": "any", **values}, [SpeculateOptions])
    assert Settings(settings.as_values(), [SpeculateOptions])[SpeculateOptions] == settings[SpeculateOptions]
    return settings[SpeculateOptions].speculative_config


def test_vllms_spellings_old_and_new():
    ngram = config_of(
        speculative_config={"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 4}
    )
    text = '{"method": "NGram", "model": null, "num_speculative_tokens": 5, "prompt_lookup_max": 4}'
    assert ngram.match_lengths == range(2, 5)
    assert ngram == config_of(
        speculative_model="[ngram]", num_speculative_tokens=5, ngram_prompt_lookup_max=4
    )
    assert ngram == config_of(speculative_config=text)
    assert config_of(speculative_config={"model": "a/b"}) == config_of(speculative_model="a/b")
    assert config_of(speculative_config={"model": "a/b"}).method == "draft_model"
    assert config_of(speculative_model=None, num_speculative_tokens=None) is None


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ({}, "method: Field required"),
        ("ngram", "should be a JSON object"),
        ([1], "should be a JSON object"),
        ({"method": "eagle3", "model": "a/b"}, "method: should be 'ngram', 'draft_model' or 'self'"),
        ({"method": "draft_model"}, "needs a model"),
        ({"method": "ngram", "bits": 4}, "bits is for method 'self'"),
        ({"method": "self", "model": "a/b"}, "model is for method 'draft_model'"),
        ({"method": "self", "bits": 2}, "bits: should be greater than or equal to 3"),
        ({"method": "ngram", "num_speculative_tokens": 128}, "num_speculative_tokens: should be less"),
        ({"method": "ngram", "prompt_lookup_min": 5, "prompt_lookup_max": 4}, "should not be above"),
        ({"method": "ngram", "lookup": 3}, "lookup: Extra inputs"),
    ],
)
def test_a_bad_config_is_refused_by_name(config, complaint):
    with pytest.raises(OptionError, match=f"^speculative_config: .*{complaint}"):
        config_of(speculative_config=config)


@pytest.mark.parametrize("config", [None, {"method": "ngram"}])
def test_an_older_option_without_its_model_is_not_ignored(config):
    with pytest.raises(OptionError, match="ngram_prompt_lookup_max belongs in speculative_config"):
        config_of(speculative_config=config, ngram_prompt_lookup_max=4)


def test_a_draft_is_no_longer_than_a_step_allows(large):
    assert plan_for(large, {"method": "ngram"}, long_prefill_token_threshold=8).max_draft_tokens == 7


def test_a_draft_cache_that_cannot_fit_is_refused_in_the_users_terms(large, small):
    with pytest.raises(InsufficientMemoryError, match=r"a cache of 900,000 tokens .* shorter context"):
        plan_for(large, {"model": small, "max_model_len": "900k"})


@pytest.mark.parametrize("bits", [4, 6])
def test_auto_moves_more_to_make_room_for_the_copies(bits, large):
    plain, plan = plan_for(large, None), plan_for(large, SELF | {"bits": bits})
    assert plan.device_bytes == pytest.approx(plain.device_bytes, rel=0.001)
    assert plan.kv_tokens >= 8192 and plan.offloaded_bytes > plain.offloaded_bytes
    each = bits + 24 / 64 * (1 if bits == 4 else 2)
    assert plan.host_weights.stand_in_bytes == pytest.approx(
        plan.host_weights.host_bytes["layers"] * each / 16, rel=0.001
    )


@pytest.mark.parametrize(
    ("gib", "limit", "expected"), [(12, 8192, 6), (11, 8192, 5), (8.5, 8192, 3), (8.5, None, 4), (8, None, 3)]
)
def test_the_copies_are_the_finest_that_leave_room_for_the_context(gib, limit, expected, large):
    def plan_with(bits):
        with suppress(InsufficientMemoryError):
            plan = plan_for(large, SELF | {"bits": bits}, gpu_memory=f"{gib}GiB", max_model_len=limit)
            return plan if plan.max_model_len >= (limit or 4096) else None

    assert plan_with(None) == plan_with(expected) is not None
    assert expected == 6 or not plan_with(expected + 1)


@pytest.mark.parametrize("cache", [{"kv_cache_memory_bytes": 2**28}, {"num_gpu_blocks_override": 128}])
def test_a_small_cache_of_a_set_size_costs_no_bits(cache, large):
    (rank,) = ranks_for(large, SELF, max_model_len=None, **cache)
    assert rank.plan == refit(rank) == plan_for(large, SELF | {"bits": 6}, max_model_len=None, **cache)


@pytest.mark.parametrize(
    ("host_gib", "layout"),
    [(13, {"tensor_parallel_size": 2, "gpu_memory": "7GiB"}), (24, {"data_parallel_size": 2})],
)
def test_ranks_take_the_finest_copies_for_which_their_host_has_room(host_gib, layout, large, monkeypatch):
    def imagine_seats(options):
        return [replace(each, host_bytes=host_gib * GIB) for each in seats.imagine_seats(options)]

    monkeypatch.setattr(planner, "imagine_seats", imagine_seats)
    layout = layout | {"max_model_len": 4096}
    ranks = ranks_for(large, SELF, **layout)
    bits = ranks[0].fitter.speculation.bits
    assert plan_of(ranks) == plan_for(large, SELF | {"bits": bits}, **layout)
    assert [refit(each).host_weights for each in ranks] == [each.plan.host_weights for each in ranks]
    with pytest.raises(InsufficientMemoryError, match="on one host"):
        plan_for(large, SELF | {"bits": bits + 1}, **layout)


def test_the_plan_names_the_copies_of_unequal_cards(large, monkeypatch):
    def imagine_seats(options):
        first, second = seats.imagine_seats(options)
        return [first, replace(second, memory_bytes=11 * GIB // 2)]

    monkeypatch.setattr(planner, "imagine_seats", imagine_seats)
    shown = str(plan_for(large, SELF, gpu_memory="8GiB", tensor_parallel_size=2, max_model_len=4096))
    assert "6-bit copies" in shown and "3-bit copies" in shown


@pytest.mark.parametrize(("gib", "bits", "means"), [(12, 6, "fewer bits"), (8.5, 3, "n-grams")])
def test_memory_that_runs_short_after_loading_is_a_matter_of_bits(gib, bits, means, large):
    (rank,) = ranks_for(large, SELF, gpu_memory=f"{gib}GiB")
    assert rank.fitter.speculation.bits == bits
    with pytest.raises(InsufficientMemoryError, match=f"draft from {means}"):
        rank.fitter.size(rank.plan, rank.fitter.hardware.most_free_bytes - GIB)


def test_copies_stay_well_below_the_size_of_the_weights(large):
    assert plan_for(large, SELF, quantization="fp8", cpu_offload_gb=3).draft_source.startswith("5-bit")


def test_the_advised_offload_leaves_room_for_the_copies(large):
    with pytest.raises(InsufficientMemoryError, match=r"set cpu_offload_gb=([\d.]+)") as refusal:
        plan_for(large, SELF, cpu_offload_gb=0)
    advised = float(str(refusal.value).partition("cpu_offload_gb=")[2].split()[0])
    assert plan_for(large, SELF, cpu_offload_gb=advised).max_draft_tokens == 31
    with pytest.raises(InsufficientMemoryError):
        plan_for(large, SELF, cpu_offload_gb=advised - 0.5)


@pytest.mark.parametrize(
    ("bits", "advice"),
    [(6, r"fewer bits \(the copies take 5.49 GiB"), (None, r"n-grams \(the copies take 2.74")],
)
def test_copies_that_do_not_fit_are_named_as_the_cause(bits, advice, large):
    with pytest.raises(InsufficientMemoryError, match=f"To run, .*draft from {advice}"):
        plan_for(large, SELF | {"bits": bits}, gpu_memory="8GiB" if bits else "6GiB")


def test_with_nothing_on_the_host_self_drafts_are_switched_off(large):
    plan = plan_for(large, SELF, gpu_memory="24GiB")
    assert ("speculation" in plan.features, plan.max_draft_tokens) == (False, 0)
    assert "no layer or expert is on the host" in plan.fallbacks["speculation"]


def test_copies_that_would_be_no_smaller_are_refused(large):
    with pytest.raises(UnsupportedError, match=r'8-bit copies would take 10\d%.*Lower "bits"'):
        plan_for(large, SELF | {"bits": 8}, quantization="fp8", cpu_offload_gb=3)
    for bits, share in (None, r"10\d"), (3, r"8\d"):
        with pytest.raises(UnsupportedError, match=rf'would take {share}%.* Draft with {{"method": "ngram"'):
            plan_for(large, SELF | {"bits": bits}, quantization="awq", gpu_memory="5GiB")


def test_a_draft_model_is_reserved_on_the_first_rank_only(large, small):
    alone = plan_for(small, None)
    values = {"model": large, "speculative_config": {"model": small}, "tensor_parallel_size": 2, **SMALL_CARD}
    first, second = draw_up_ranks(create_host(), values | {"gpu_memory": "16GiB"}, may_imagine=True)
    assert first.plan.reserved == {"speculation": alone.weight_bytes + 8192 // 16 * alone.block_bytes}
    assert (second.plan.reserved, second.plan.max_draft_tokens) == ({}, 31)


def test_a_draft_model_has_a_format_of_its_own(large, small):
    dense, packed = (plan_for(large, {"model": small, "quantization": each}) for each in (None, "gptq"))
    assert packed.reserved["speculation"] < 0.6 * dense.reserved["speculation"]
    assert list(packed.formats) == ["dense"]


@pytest.mark.parametrize(
    ("shape", "complaint"), [("smollm2-135m", "same tokenizer"), ("qwen3.5-35b-a3b", "cannot take back")]
)
def test_an_unfit_draft_model_is_refused(shape, complaint, large):
    with (
        model_for(shape) as folder,
        pytest.raises(UnsupportedError, match=f"^With the draft model.*{complaint}"),
    ):
        plan_for(large, {"model": folder}, gpu_memory="140GiB")


def test_a_draft_model_stops_where_its_rope_would_change(tiny, tmp_path):
    values = {"model": tiny.path, "speculative_config": {"model": tiny_family(tmp_path, "phi3").path}}
    plan = draw_up(create_host(), values).draft_model.plan
    assert plan.max_model_len == plan.kv_stale_after < plan.model_max_len


def test_a_missing_draft_model_is_named_as_such(large, tmp_path):
    with pytest.raises(CheckpointError, match=r"^With the draft model: .*config\.json"):
        plan_for(large, {"model": tmp_path})


def test_a_second_or_a_careless_plugin_is_refused(large):
    with pytest.raises(PluginError, match="'SeerPlugin' and 'speculate' each speculate"):
        plan_for(large, {"method": "ngram"}, [Seer(9).as_plugin()])
    with model_for("qwen3.5-27b") as folder, pytest.raises(PluginError, match="REWINDABLE"):
        plan_for(folder, None, [Seer(9).as_plugin()])


def test_the_command_shows_the_drafts(large, capsys):
    flags = ["--load-format", "dummy", "--gpu-memory", "12GiB", "--cpu-offload-gb", "auto"]
    assert main(["plan", str(large), *flags, "--speculative-config", json.dumps(SELF)]) == 0
    shown = capsys.readouterr().out
    assert "up to 31 tokens, from 6-bit copies" in shown and "to draft" in shown
