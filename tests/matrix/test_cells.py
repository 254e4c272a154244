"""Every cell of `engine matrix` is what an engine does."""

from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from engine import UnsupportedError
from engine.cli.main import main
from engine.loading import seats
from engine.loading.dense import DenseSpec
from engine.plugin import Format
from engine.plugin.matrix import build_matrix
from engine.testing.logits import check_logits
from tests.matrix.cases import CELLS, GRAPHS, PARTS, WITH_EXPERTS, Case, cases_for, declared, of_kind
from tests.matrix.samples import Samples, remembering, with_every_expert_chosen
from tests.offload.helpers import SMALL
from tests.support.guard import guarded
from tests.support.plugins.inline import plugin
from tests.support.tiny import open_engine

CASES = [case for device in of_kind("device") for case in cases_for(device)]


class PinnedSpec(DenseSpec):
    format = Format(name="pinned", traits=frozenset(), way_out="leave quantization unset")


# No built-in format refuses anything, so one that claims no trait stands in for those that do.
PINNED = plugin(
    "Pinned",
    PinnedSpec.format,
    engine_load_weight=lambda module, checkpoint, settings: (
        PinnedSpec(module, checkpoint) if settings.core.quantization == "pinned" else None
    ),
)
REFUSED = [cell for cell in build_matrix(list(declared(PINNED).values())) if cell.verdict == "refused"]


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    return Samples(tmp_path_factory)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=str(case), marks=[] if case.device.name == "cpu" else pytest.mark.gpu)
        for case in CASES
    ],
)
def test_logits_match_the_reference(case, samples, monkeypatch):
    sample, base = samples.get(case.format.name, case.model.name)
    if case.device.name == "cuda<8.0":
        # A newer card then takes the older ones' paths.
        monkeypatch.setattr(seats, "_FIRST_TRITON_CAPABILITY", (99, 0))
    on = {part.name for part in case.agreement.active if part.kind == "feature"}
    references = {None: base}
    if "lora" in on:
        adapter = samples.adapter(case.format.name, case.model.name)
        references[adapter.request] = adapter.model
    options = SMALL | case.options | sample.options
    if config := options.get("speculative_config"):
        # The model is its own draft model, so that one comes in every format and family too.
        options["speculative_config"] = config | {
            "model": sample.model,
            "quantization": options.get("quantization"),
        }
        # A step that reads a prompt has no drafts.
        options["max_num_batched_tokens"] = 256
    if case.model.name in WITH_EXPERTS and case.dtype.name != "float32":
        # Rounding can tip a close choice of experts, which no tolerance covers. So there is no choice.
        options["hf_overrides"], references = with_every_expert_chosen(references)
    references = {request: remembering(model) for request, model in references.items()}
    # The guard watches weights on the host, and cannot reach into other processes.
    is_on_host = bool(on & {"offload", "on_demand"})
    guarding = guarded(options["device"]) if is_on_host and case.num_ranks == 1 else nullcontext([])
    with guarding as guard, open_engine(sample.model, plugins=guard, **options) as llm:
        check_logits(llm, references)
        again, counters = check_logits(llm, references), llm.get_counters()

    plan, asked = llm.plan, {part.name for part in case.features}
    # The switch for the other device's graphs is also this one's.
    own_graphs = set(GRAPHS) - asked if asked.intersection(GRAPHS) else set()
    assert set(plan.features) - own_graphs == on
    assert (plan.dtype, case.format.name in plan.formats) == (case.dtype.name, True)
    assert plan.architecture == case.model.name
    assert (plan.offloaded_bytes > plan.weight_bytes / 3) == is_on_host
    assert bool(counters.get("cpu_bytes")) == ("cpu_compute" in on)
    assert len(plan.ranks or [plan]) == case.num_ranks
    assert any(output.num_accepted_draft_tokens for output in again) == ("speculation" in on)
    assert any(output.num_cached_tokens for output in again) == ("prefix_caching" in on)


def test_the_cases_show_every_cell():
    shown = set().union(*(case.shown for case in CASES))
    assert [cell for pair, cell in CELLS.items() if (pair in shown) == (cell.verdict == "refused")] == []


def test_no_built_in_format_refuses_anything():
    verdicts = {cell.verdict for pair, cell in CELLS.items() if not pair.isdisjoint(of_kind("format"))}
    assert "works" in verdicts and "refused" not in verdicts


@pytest.mark.parametrize("cell", REFUSED, ids=lambda cell: f"{cell.first.name}-{cell.second.name}")
def test_a_refusal_gives_its_reason_before_any_weight_is_read(cell, samples, no_weights_read, monkeypatch):
    pair = cell.first, cell.second
    chosen = {PARTS[name].kind: PARTS[name] for name in ("cpu", "float32", "dense")}
    chosen |= {part.kind: part for part in pair if part.kind in chosen}
    model = PARTS["mixtral" if PARTS["experts"] in pair else "llama"]
    case = Case(**chosen, model=model, features=tuple(part for part in pair if part.kind == "feature"))
    if case.device.name == "cuda<8.0":
        card = SimpleNamespace(major=7, minor=5, total_memory=16 * 2**30)
        monkeypatch.setattr(seats, "_choose_devices", lambda options, count: ["cuda:0"])
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    options = SMALL | case.options | {"quantization": "pinned" if case.format.name == "pinned" else None}
    with pytest.raises(UnsupportedError) as refusal:
        open_engine(samples.get("dense", model.name)[0].model, plugins=[PINNED], **options)
    assert cell.reason in str(refusal.value)


def test_the_documented_matrix_is_the_commands(capsys):
    assert main(["matrix", "--plugins", "no:rounded,no:on_demand"]) == 0
    page = (Path(__file__).parents[2] / "docs" / "matrix.md").read_text(encoding="utf-8")
    assert page.endswith(f"\n\n{capsys.readouterr().out}"), (
        "Replace the page's end with this command's output."
    )
