"""The kit must bite: each format here has one fault, and the check for it must fail."""

import importlib
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch

from engine.plugin import Format, Weight, WeightSpec, traits
from engine.testing import FormatSuite, Packed, write_sample
from engine.testing.probes import Waits
from engine.testing.subject import Place, Subject
from tests.support.plugins.inline import plugin

TORCH, NUMBA = Place("cpu", "torch", "float32"), Place("cpu", "numba", "float32")


@dataclass(frozen=True, eq=False)
class Halved(Weight):
    """The sound format that the others spoil: it stores half of each weight."""

    def dequantize(self):
        return 2 * self.tensors["half"]

    def apply(self, x):
        return 2 * self.target.kernels.linear(x, self.tensors["half"], True)

    def apply_stack(self, stack, x, routing):
        return 2 * self.target.kernels.grouped_linear(x, stack.tensors["half"], stack.slots, routing, True)


class HalvedSpec(WeightSpec):
    weight = Halved

    def __init__(self, module, checkpoint):
        self.module, self.checkpoint, self.name = module, checkpoint, f"{module.name}.half"
        self.expect()

    def expect(self):
        self.checkpoint.expect(self.name, (self.module.rows, self.module.columns), torch.float32)

    def nbytes(self, shard, target):
        return 4 * len(shard.rows) * len(shard.columns)

    def load(self, shard, target):
        return self.weight(
            {"half": self.checkpoint.read(self.name, target.device, shard.rows, shard.columns)}, target
        )


def weight_with(**methods):
    return {"weight": dataclass(frozen=True, eq=False)(type("Faulty", (Halved,), methods))}


def cache_on_first_use(self, x):
    return x @ vars(self).setdefault("dense", self.dequantize()).T


def scale_the_input_in_place(self, x):
    return self.target.kernels.linear(x.mul_(2), self.tensors["half"], True)


def reuse_the_output(self, x, outputs={}):  # noqa: B006
    result = Halved.apply(self, x)
    return outputs.setdefault(result.shape, result).copy_(result)


def hide_in_a_tensor(self, shard, target):
    weight = HalvedSpec.load(self, shard, target)
    weight.tensors["half"].factor = torch.tensor(2.0)
    return weight


def keep_the_first_address(self, x, first={}):  # noqa: B006
    return 2 * x @ first.setdefault(self.tensors["half"].shape, self.tensors["half"]).T


def keep_a_view(self, shard, target):
    half = HalvedSpec.load(self, shard, target).tensors["half"]
    return Halved({"half": half.repeat(2, 1)[: len(half)]}, target)


def expect_any_shape(self):
    stored = self.checkpoint.tensors.get(self.name)
    self.checkpoint.expect(self.name, stored.shape if stored else (1,))


def expect_everything(self):
    for name, info in list(self.checkpoint.tensors.items()):
        if name.startswith(f"{self.module.name}."):
            self.checkpoint.expect(name, info.shape, info.dtype)


def read_while_planning(self):
    HalvedSpec.expect(self)
    self.checkpoint.read(self.name, torch.device("cpu"))


def start_every_shard_at_0(self, shard, target):
    return HalvedSpec.load(self, replace(shard, columns=range(len(shard.columns))), target)


def join_backwards(self, others):
    if all(isinstance(other, Halved) for other in others):
        return self.with_tensors({"half": torch.cat([part.tensors["half"] for part in (*others, self)])})
    return None


def join_with_anything(self, others):
    parts = [next(iter(part.tensors.values())) for part in (self, *others)]
    return self.with_tensors({"half": torch.cat(parts)})


def compute_in_numpy(self, x):
    return torch.from_numpy(2 * x.numpy() @ self.tensors["half"].numpy().T)


def invent_no_dummies(self):
    self.checkpoint.expect(self.name, (self.module.rows, self.module.columns), dummy=lambda noise: noise / 0)


# The check that must fail, and what is changed in the spec.
FAULTS = {
    "a misspelled trait": ("it_claims_only_traits_that_are_checked", {"traits": {"engine.splitable"}}),
    "reading early": ("planning_reads_no_weights", {"expect": read_while_planning}),
    "any shape": ("a_missing_or_misshapen_tensor_is_named", {"expect": expect_any_shape}),
    "any tensor": ("an_unexplained_tensor_is_refused", {"expect": expect_everything}),
    "a wrong scale": (
        "every_weight_dequantizes_to_the_reference",
        weight_with(dequantize=lambda self: 2.001 * self.tensors["half"]),
    ),
    "too few bytes": ("the_plan_counts_its_bytes", {"nbytes": lambda self, shard, target: 4}),
    "a view": ("the_plan_counts_its_bytes", {"load": keep_a_view}),
    "wrong past 64 tokens": (
        "products_of_any_number_of_tokens",
        weight_with(apply=lambda self, x: Halved.apply(self, x) * (torch.arange(len(x)) < 64)[:, None]),
    ),
    "rounding in float32": (
        "products_of_any_number_of_tokens",
        weight_with(apply=lambda self, x: Halved.apply(self, x.half().float())),
    ),
    "a wrong lookup": ("rows_are_looked_up", weight_with(lookup=lambda self, ids: self.tensors["half"][ids])),
    "mixing rows": (
        "padding_rows_leave_the_others_alone",
        weight_with(apply=lambda self, x: Halved.apply(self, x / x.abs().max()) * x.abs().max()),
    ),
    "a cache": ("applying_changes_nothing", weight_with(apply=cache_on_first_use)),
    "writing to x": ("applying_changes_nothing", weight_with(apply=scale_the_input_in_place)),
    "one output": ("applying_changes_nothing", weight_with(apply=reuse_the_output)),
    "a hidden tensor": ("it_can_be_moved_by_its_tensors", {"load": hide_in_a_tensor}),
    "a kept address": ("it_can_be_moved_by_its_tensors", weight_with(apply=keep_the_first_address)),
    "a layout for one kernel set": (
        "relocatable_means_that_the_host_can_look_rows_up",
        weight_with(lookup=lambda self, ids: self.dequantize()[ids] * (self.target.kernel_set == "numba")),
    ),
    "another layout on the CPU": (
        "cpu_readable_means_that_the_cpu_multiplies_the_same_bytes",
        weight_with(
            apply=lambda self, x: Halved.apply(self, x.flip(1) if self.target.kernel_set == "numba" else x)
        ),
    ),
    "no kernel for the CPU": (
        "cpu_readable_means_that_the_cpu_multiplies_the_same_bytes",
        weight_with(apply=Weight.apply),
    ),
    "the default dtype": (
        "it_ignores_torchs_defaults",
        weight_with(apply=lambda self, x: Halved.apply(self, x) * torch.ones(1, device=x.device)),
    ),
    "a backward join": ("it_joins_rightly_or_declines", weight_with(join=join_backwards)),
    "a trusting join": ("it_joins_rightly_or_declines", weight_with(join=join_with_anything)),
    "ignoring slots": (
        "its_weights_serve_as_experts",
        weight_with(
            apply_stack=lambda self, stack, *rest: Halved.apply_stack(self, replace(stack, slots=None), *rest)
        ),
    ),
    "ignoring a shard's start": (
        "splittable_means_that_shards_make_up_the_whole",
        {"load": start_every_shard_at_0},
    ),
    "no cut": ("splittable_means_that_shards_make_up_the_whole", {"granularity": (1, 4096)}),
    "unrecorded work": (
        "replayable_means_that_products_can_be_captured",
        weight_with(apply=compute_in_numpy),
    ),
    "a dense copy": ("replayable_means_that_products_can_be_captured", weight_with(apply=Weight.apply)),
    "dense experts": (
        "replayable_means_that_products_can_be_captured",
        weight_with(apply_stack=Weight.apply_stack),
    ),
    "waiting": (
        "graph_safe_means_that_products_never_wait",
        weight_with(apply=lambda self, x: Halved.apply(self, x if x.any() else -x)),
    ),
    "a mask": (
        "graph_safe_means_that_products_never_wait",
        weight_with(apply=lambda self, x: Halved.apply(self, x[x[:, 0].isfinite()])),
    ),
    "a waiting lookup": (
        "graph_safe_means_that_products_never_wait",
        weight_with(lookup=lambda self, ids: self.dequantize()[ids.tolist()]),
    ),
    "wrong logits": (
        "logits_match_transformers",
        weight_with(apply=lambda self, x: 1.01 * Halved.apply(self, x)),
    ),
    "only a few rows at once": (
        "logits_match_peft",
        weight_with(lookup=lambda self, ids: self.dequantize()[ids] * (torch.arange(len(ids)) < 8)[:, None]),
    ),
    "bad dummies": ("dummy_weights_run", {"expect": invent_no_dummies}),
}
CHECKS = sorted(name.removeprefix("test_") for name in dir(FormatSuite) if name.startswith("test_"))


class Suite(FormatSuite):
    format_name = "halved"

    @classmethod
    def make_sample(cls, folder):
        return write_sample(
            folder,
            lambda name, matrix: Packed({"half": matrix / 2}, matrix) if name.endswith("_proj") else None,
        )


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return Suite.make_sample(tmp_path_factory.mktemp("halved"))


def run(check, sample, changes):
    format_ = Format(name="halved", traits=frozenset(changes.get("traits", traits.TUNED)))
    spec = type("Spec", (HalvedSpec,), {"format": format_, **changes})

    def load_weight(module, checkpoint):
        is_own = (
            module.kind == "linear" if checkpoint.is_dummy else f"{module.name}.half" in checkpoint.tensors
        )
        return spec(module, checkpoint) if is_own else None

    sample = replace(sample, plugins=[plugin("Halved", format_, engine_load_weight=load_weight)])
    subject = Subject("halved", sample, NUMBA if check.startswith(("replayable", "relocatable")) else TORCH)
    with tempfile.TemporaryDirectory() as folder:
        getattr(Suite(), f"test_{check}")(subject, *([Path(folder)] if "peft" in check else []))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails_its_check(fault, sample):
    check, changes = FAULTS[fault]
    with pytest.raises((AssertionError, pytest.fail.Exception)):
        run(check, sample, changes)


def test_a_strided_tensor_is_named(sample):
    def load(self, shard, target):
        return Halved({"half": HalvedSpec.load(self, shard, target).tensors["half"].T.contiguous().T}, target)

    with pytest.raises(AssertionError, match=r"'half' of model.\S+ is not contiguous"):
        run("the_plan_counts_its_bytes", sample, {"load": load})


def test_without_its_extra_the_kit_gives_the_install_line(sample, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(ImportError, match=r"peft: pip install 'engine\[testing\]'"):
        run("logits_match_peft", sample, {})
    monkeypatch.setitem(sys.modules, "pytest", None)
    with pytest.raises(ImportError, match=r"pytest: pip install 'engine\[testing\]'"):
        importlib.reload(sys.modules["engine.testing"])


@pytest.mark.parametrize("check", CHECKS)
def test_the_sound_format_passes_and_some_fault_fails(check, sample):
    run(check, sample, {})
    assert check in {failing for failing, _ in FAULTS.values()}


@pytest.mark.parametrize(
    ("fault", "trait"),
    [
        ("ignoring a shard's start", traits.SPLITTABLE),
        ("a dense copy", traits.REPLAY_SAFE),
        ("a layout for one kernel set", traits.RELOCATABLE),
        ("no kernel for the CPU", traits.CPU_READABLE),
    ],
)
def test_a_trait_that_is_declined_is_not_asked_for(fault, trait, sample):
    check, changes = FAULTS[fault]
    for name in (check, "logits_match_transformers"):
        run(name, sample, changes | {"traits": traits.TUNED - {trait}})


@pytest.mark.parametrize(
    "check", [name for name in CHECKS if name.startswith(("splittable", "replayable", "relocatable"))]
)
def test_a_declined_trait_must_be_honoured_by_the_engine(check, sample, monkeypatch):
    monkeypatch.setattr("engine.plugin.capabilities.find_conflicts", lambda components: iter(()))
    with pytest.raises((AssertionError, pytest.fail.Exception)):
        run(check, sample, {"traits": ()})


@pytest.mark.gpu
def test_reading_a_constant_on_the_host_is_no_wait_for_a_gpu():
    constant, x = torch.ones(3), torch.ones(3, device="cuda")
    with Waits(x.device) as waits:
        constant.tolist()
        x.sum().item()
        torch.nonzero(input=x)
    assert waits.calls == ["item", "nonzero"]
