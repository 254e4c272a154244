"""Small plugins, each through one hook, against transformers changed in the same way."""

import copy
from dataclasses import replace

import pytest
import torch
from transformers import LlamaConfig

from engine import PluginError, UnsupportedError
from engine.loading.checkpoints import StoredCheckpoint
from engine.loading.dense import DenseSpec
from engine.models.llama import Llama
from engine.plugin import Architecture, Format, Requirement, Wrapper, traits
from engine.plugin.files import Folder
from tests.support.plugins import int8
from tests.support.plugins.inline import feature, plugin
from tests.support.reference import assert_matches, largest_error
from tests.support.tiny import GRAPHS, VOCAB_SIZE, generate, open_engine, random_prompts, scored

INT8, STEER = "tests.support.plugins.int8", "tests.support.plugins.steer"
PROMPTS = random_prompts(3, 41)


def steered(model, amount):
    model = copy.deepcopy(model)
    for layer in model.model.layers:
        layer.self_attn.v_proj.weight.data *= 1 + amount
    model.model.layers[0].register_forward_hook(lambda module, inputs, output: output + amount)
    return model


@pytest.mark.parametrize("backend", ["uni", "mp"])
def test_a_format_and_wrappers_that_have_never_met(backend, quantized, device):
    options = {"plugins": [INT8, STEER], "steer_by": 0.5, "distributed_executor_backend": backend}
    with open_engine(quantized.path, device=device, quantization="INT8_rows", **options) as llm:
        outputs = generate(llm, PROMPTS, scored())
    assert set(llm.plan.formats) == {"int8", "dense"}
    assert GRAPHS[device] in llm.plan.fallbacks
    assert_matches(steered(quantized.model, 0.5), outputs)
    assert largest_error(quantized.model, outputs[0]) > 0.1


def test_wrappers_run_only_when_their_feature_is_on(tiny, device):
    for amount in (0, -0.4):
        with open_engine(tiny.path, device=device, plugins=[STEER], steer_by=amount) as llm:
            assert ("steer" in llm.plan.features) == bool(amount)
            assert GRAPHS[device] in llm.plan.features
            assert_matches(steered(tiny.model, amount), generate(llm, PROMPTS, scored()))


def test_sites_and_stages_describe_the_model_and_the_plan_counts_its_bytes(quantized):
    sites, scopes = [], []
    watcher = plugin(
        "Watcher",
        engine_wrap_site=lambda site: sites.append(site),
        engine_wrap_forward=lambda scope: scopes.append(scope),
    )
    with open_engine(quantized.path, plugins=[int8, watcher]) as llm:
        plan = llm.plan
    embedding, qkv, *_, head = sites
    assert (embedding.kind, head.kind, head.segments[0].shard.rows) == (
        "embedding",
        "head",
        range(VOCAB_SIZE),
    )
    assert head.weights[0] is embedding.weights[0]
    assert [(s.module.name[-6:], s.offset) for s in qkv.segments] == [
        ("q_proj", 0),
        ("k_proj", 96),
        ("v_proj", 128),
    ]
    assert [(scope.kind, len(scope.sites)) for scope in scopes] == [("block", 4), ("block", 4), ("model", 10)]

    weights = {weight for site in sites for weight in site.weights}
    vectors = sum(parameter.nbytes for parameter in quantized.model.parameters() if parameter.dim() == 1)
    assert plan.weight_bytes == vectors + sum(t.nbytes for weight in weights for t in weight.tensors.values())
    moved = qkv.weights[1].with_tensors({"weight": 2 * qkv.weights[1].tensors["weight"]})
    torch.testing.assert_close(
        moved.dequantize(), 2 * quantized.model.model.layers[0].self_attn.k_proj.weight
    )


def test_dense_neighbours_are_joined(tiny):
    sites = []
    open_engine(
        tiny.path, plugins=[plugin("Watcher", engine_wrap_site=lambda site: sites.append(site))]
    ).close()
    assert [(len(site.segments), len(site.weights)) for site in sites[1:5]] == [
        (3, 1),
        (1, 1),
        (2, 1),
        (1, 1),
    ]


@pytest.mark.parametrize("arrange", [list, reversed])
def test_wrapping_order_is_declared_not_discovered(arrange, tiny):
    calls = []

    def wrapping(name, order):
        wrapper = Wrapper(name, order, lambda inner, state, batch: calls.append(name) or inner(state, batch))
        return plugin(
            name, feature(name), engine_wrap_forward=lambda scope: wrapper if scope.kind == "model" else None
        )

    open_engine(tiny.path, plugins=arrange([wrapping("b", 1), wrapping("c", 0), wrapping("a", 1)])).close()
    assert calls[:3] == ["b", "a", "c"]


def test_a_fallback_is_logged_once_and_takes_effect(tiny, caplog):
    with open_engine(tiny.path, plugins=[plugin("Stateful", feature("stateful"))]) as llm:
        outputs = [generate(llm, PROMPTS[1], scored())[0] for _ in range(2)]
    assert "feature 'stateful' lacks" in llm.plan.fallbacks["prefix_caching"]
    assert caplog.text.count("prefix_caching is off") == 1
    assert outputs[1].num_cached_tokens == 0


def test_all_refusals_come_together_with_their_ways_out(quantized, no_weights_read):
    needs = (
        Requirement("x.movable", ("format",), "it moves bytes"),
        Requirement("x.fast", ("device",), "it is slow"),
    )
    mover = plugin("Mover", feature("mover", requires=needs, way_out="set move=False"))
    with pytest.raises(UnsupportedError) as refusal:
        open_engine(quantized.path, plugins=[int8, mover])
    assert len(lines := str(refusal.value).splitlines()[1:]) == 3
    assert (
        "format 'int8' lacks: it moves bytes. To run, set move=False or use a dense checkpoint." in lines[1]
    )
    assert "device 'cpu' lacks" in lines[2]


def test_a_plugin_may_veto_the_plan(tiny, no_weights_read):
    vetoer = plugin("Vetoer", engine_check_plan=lambda plan: f"{plan.kv_tokens} tokens are too many.")
    with pytest.raises(UnsupportedError, match="1536 tokens are too many"):
        open_engine(tiny.path, plugins=[vetoer])


def test_two_claimants_are_both_named(quantized, no_weights_read):
    other = replace(int8.INT8, name="other", aliases=())
    spec = type("OtherSpec", (int8.Int8Spec,), {"format": other})
    rival = plugin("Rival", other, engine_load_weight=lambda module, checkpoint: spec(module, checkpoint))
    with pytest.raises(PluginError, match=rf"'Rival' and '{INT8}' each claim model\."):
        open_engine(quantized.path, plugins=[INT8, rival])


def test_what_a_plugin_does_not_declare_cannot_slip_past_negotiation(tiny):
    spec = type("HiddenSpec", (DenseSpec,), {"format": Format(name="hidden")})
    for hook, kind in (
        ({"engine_load_weight": lambda module, checkpoint: spec(module, checkpoint)}, "format"),
        ({"engine_wrap_site": lambda site: Wrapper("hidden", 0, print)}, "feature"),
    ):
        with pytest.raises(PluginError, match=f"{kind} 'hidden' without listing it"):
            open_engine(tiny.path, plugins=[plugin("Sly", **hook)])


def test_a_named_format_must_be_the_checkpoints(tiny, no_weights_read):
    with pytest.raises(UnsupportedError, match=r"No weight .* is in the int8 format"):
        open_engine(tiny.path, plugins=[int8], quantization="int8")
    with pytest.raises(
        UnsupportedError, match="No installed plugin reads the 'int5' format; they read dense"
    ):
        open_engine(tiny.path, hf_overrides={"quantization_config": {"quant_method": "int5"}})


def test_a_plugin_opens_its_own_kind_of_reference_and_registers_an_architecture(tiny):
    def open_own(settings):
        if settings.core.model == "zoo://alpaca":
            return StoredCheckpoint(Folder(tiny.path), settings.core)
        return None

    def build(config, builder):
        return Llama(LlamaConfig.from_dict(config.to_dict()), builder)

    alpaca = Architecture(
        name="alpaca", class_names=("Alpaca",), traits=frozenset({traits.PREFIX_SAFE}), build=build
    )
    zoo = plugin(
        "Zoo",
        engine_open_checkpoint=open_own,
        engine_amend_config=lambda: {"model_type": "alpaca", "architectures": ["Alpaca"]},
        engine_architectures=lambda: [alpaca],
    )
    with open_engine("zoo://alpaca", plugins=[zoo]) as llm:
        assert llm.plan.architecture == "alpaca"
        assert_matches(tiny.model, generate(llm, PROMPTS, scored()))
