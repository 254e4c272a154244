"""Mixtures of experts: how they are stored, in which formats, and what wrappers see of them."""

import copy
from dataclasses import dataclass

import pytest
import torch

from engine import CheckpointError, UnsupportedError
from engine.loading.experts import stack_experts
from engine.plugin import ExpertStack, Target, Weight, Wrapper, traits
from tests.support.configs import plan_of
from tests.support.families import tiny_family
from tests.support.plugins import int8
from tests.support.plugins.inline import feature, plugin
from tests.support.reference import assert_matches, largest_error
from tests.support.tensors import change_tensors, read_tensors, store_as_int8
from tests.support.tiny import GRAPHS, generate, open_engine, random_prompts, scored

PROMPTS = random_prompts(2, 45)
REPLAYABLE = frozenset({traits.GRAPH_SAFE, traits.REPLAY_SAFE})


def merge_experts(tiny):
    tiny.model.save_pretrained(tiny.path, save_original_format=False)
    assert read_tensors(tiny.path)["model.layers.0.mlp.experts.gate_up_proj"].dim() == 3


def rename_as_qwen(tiny):
    def rename(name):
        for old, new in {
            "block_sparse_moe": "mlp",
            "w1": "gate_proj",
            "w3": "up_proj",
            "w2": "down_proj",
        }.items():
            name = name.replace(old, new)
        return name

    change_tensors(tiny.path, lambda tensors: {rename(name): tensor for name, tensor in tensors.items()})


@pytest.mark.parametrize(
    ("family", "respell"),
    [("mixtral", merge_experts), ("qwen3_moe", merge_experts), ("mixtral", rename_as_qwen)],
)
def test_other_spellings_than_the_published_one(family, respell, device, tmp_path):
    tiny = tiny_family(tmp_path, family)
    assert any(".experts.0." in name for name in read_tensors(tmp_path))
    respell(tiny)
    with open_engine(tmp_path, device=device) as llm:
        assert_matches(tiny.model, generate(llm, PROMPTS, scored()))


@pytest.mark.parametrize("merged", [False, True])
def test_deleting_any_tensor_of_an_expert_layer_names_it(merged, tmp_path):
    tiny = tiny_family(tmp_path, "mixtral", num_hidden_layers=1, num_local_experts=2)
    if merged:
        merge_experts(tiny)
    tensors = read_tensors(tmp_path)
    names = [name for name in tensors if ".experts." in name or ".gate." in name]
    assert len(names) == (3 if merged else 7)
    for name in names:
        change_tensors(tmp_path, lambda _, gone=name: {n: t for n, t in tensors.items() if n != gone})
        with pytest.raises(CheckpointError, match=f"has no tensor {name}"):
            open_engine(tmp_path)


def test_all_experts_packed_as_one_matrix_are_refused(tmp_path):
    merge_experts(tiny_family(tmp_path, "mixtral", num_hidden_layers=1))
    name = "model.layers.0.mlp.experts.gate_up_proj"
    packed = {name: torch.zeros(64, 1, dtype=torch.uint8), f"{name}.scales": torch.ones(2)}
    change_tensors(tmp_path, lambda tensors: tensors | packed)
    with pytest.raises(UnsupportedError, match=f"all experts of {name} quantized as one matrix"):
        plan_of(tmp_path)


def test_the_plan_has_room_for_a_row_for_each_pair(tmp_path):
    tiny_family(tmp_path, "mixtral")
    one, three = (plan_of(tmp_path, hf_overrides={"num_experts_per_tok": count}) for count in (1, 3))
    gate_up_bytes = one.max_num_batched_tokens * 2 * 136 * 4
    assert three.activation_bytes - one.activation_bytes >= 2 * gate_up_bytes


def test_experts_that_do_not_fit_the_config(tmp_path):
    tiny = tiny_family(tmp_path, "qwen3_moe")
    apart = read_tensors(tmp_path)
    with pytest.raises(CheckpointError, match="num_experts_per_tok=12"):
        open_engine(tmp_path, hf_overrides={"num_experts_per_tok": 12})
    merge_experts(tiny)
    with pytest.raises(
        CheckpointError, match=r"gate_up_proj .* is \[11, 80, 96\] .* calls for \[11, 82, 96\]"
    ):
        open_engine(tmp_path, hf_overrides={"moe_intermediate_size": 41})
    change_tensors(tmp_path, lambda tensors: tensors | apart)
    with pytest.raises(CheckpointError, match=r"experts\.0\.gate_proj\.weight twice"):
        open_engine(tmp_path)


@pytest.mark.parametrize(
    "layout",
    [
        {"norm_topk_prob": True, "num_experts_per_tok": 11},
        {"num_experts_per_tok": 1, "decoder_sparse_step": 2, "mlp_only_layers": []},
    ],
    ids=["all experts", "one expert, every other layer"],
)
def test_other_layouts(layout, device, tmp_path):
    tiny = tiny_family(tmp_path, "qwen3_moe", **layout)
    with open_engine(tmp_path, device=device) as llm:
        assert_matches(tiny.model, generate(llm, PROMPTS, scored()))


@pytest.mark.parametrize(
    ("is_int8", "num_stacks"),
    [
        (lambda name: True, [2, 1]),
        (lambda name: ".w3." in name, [2, 1]),
        # The two int8 gates are stacked apart, because their experts differ.
        (lambda name: ".experts.1." in name or ".experts.4.w1" in name, [5, 2]),
    ],
    ids=["all", "up but not gate", "some experts"],
)
def test_a_format_that_knows_nothing_of_experts(is_int8, num_stacks, device, tmp_path, monkeypatch):
    tiny, sites = tiny_family(tmp_path, "mixtral"), []
    store_as_int8(tiny, is_int8)
    monkeypatch.setitem(vars(int8.INT8), "traits", int8.INT8.traits | REPLAYABLE)
    watcher = plugin("Watcher", engine_wrap_site=lambda site: sites.append(site))
    with open_engine(tmp_path, device=device, plugins=[int8, watcher]) as llm:
        assert GRAPHS[device] in llm.plan.features
        assert_matches(tiny.model, generate(llm, PROMPTS, scored()))
    assert [len(site.weights) for site in sites if site.kind == "grouped"][:2] == num_stacks
    vectors = sum(parameter.nbytes for parameter in tiny.model.parameters() if parameter.dim() == 1)
    matrices = sum(t.nbytes for site in sites for weight in site.weights for t in weight.tensors.values())
    assert llm.plan.weight_bytes == vectors + matrices


@pytest.mark.parametrize("num_kinds", [1, 2, 64])
def test_experts_that_only_their_metadata_tells_apart_take_little_room(num_kinds):
    @dataclass(frozen=True, eq=False)
    class Scaled(Weight):
        scale: int

        def dequantize(self):
            return self.tensors["codes"] * self.scale

    def allocate(like):
        capacities.append(len(like["codes"]))
        return {"codes": torch.empty(like["codes"].shape)}

    target, capacities = Target(torch.device("cpu"), torch.float32, torch.float32, "torch"), []
    experts = [Scaled({"codes": torch.randn(3, 5)}, target, 1 + n % num_kinds) for n in range(64)]
    stacks = stack_experts([{0: each} for each in experts], [None] * 64, allocate)
    assert sum(capacities) < 2 * 64 and len(stacks) <= max(num_kinds, 7)
    for number, expert in enumerate(experts):
        rows = [(stack, number if stack.slots is None else stack.slots[number]) for stack in stacks]
        (found,) = (stack.dequantize()[slot] for stack, slot in rows if slot >= 0)
        assert found.equal(expert.dequantize())


def test_a_wrapper_sees_logical_experts_and_may_keep_them_in_other_slots(device, tmp_path):
    tiny = tiny_family(tmp_path, "mixtral")
    gains, order = torch.tensor([1.0, 0.5, 2.0, -1.0, 1.5]), torch.tensor([3, 0, 4, 1, 2])

    def wrap(site):
        if site.kind != "grouped" or not site.segments[0].module.name.endswith("w2"):
            return None
        assert [segment.module.expert for segment in site.segments] == list(range(5))
        (stack,), place = site.weights, site.target.device
        shuffled = {name: tensor[order.to(place)] for name, tensor in stack.tensors.items()}
        moved = ExpertStack(shuffled, stack.target, stack.like, order.argsort().int().to(place), stack.offset)
        by_expert = gains.to(place)

        def call(inner, x, batch):
            factors = by_expert.index_select(0, batch.routing.experts.flatten().clamp(min=0))
            return moved.apply_grouped(x, batch.routing) * factors[:, None]

        return Wrapper("gains", 0, call)

    scaler = plugin("Gains", feature("gains", traits=REPLAYABLE), engine_wrap_site=wrap)
    with open_engine(tmp_path, device=device, plugins=[scaler]) as llm:
        outputs = generate(llm, PROMPTS, scored())
    scaled = copy.deepcopy(tiny.model)
    for layer in scaled.model.layers:
        layer.mlp.experts.down_proj.data *= gains[:, None, None]
    assert_matches(scaled, outputs)
    assert largest_error(tiny.model, outputs[1]) > 0.1
