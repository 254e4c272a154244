"""The low-bit copies, against the matrices that transformers holds."""

import pytest
import torch

from engine import InsufficientMemoryError
from engine.loading.fitting import Fitter
from engine.plugin import Target
from engine_speculate import stand_ins
from engine_speculate.rounding import round_site, rounded_bytes
from tests.formats.fp8_samples import fp8_sample
from tests.formats.samples import is_projection, model_of
from tests.offload.helpers import ALL, SMALL
from tests.speculate.helpers import acceptance_of, speculating
from tests.support.plugins.inline import plugin
from tests.support.tiny import TinyModel, generate, open_engine, random_prompts, scored


@pytest.fixture(scope="module")
def offloaded(tmp_path_factory, device):
    """Its sites, each with its outline and its matrix. Some columns are far larger than the others."""
    model, sites, outlines = TinyModel(tmp_path_factory.mktemp("uneven")), [], []
    for name, matrix in model.model.named_parameters():
        if "proj" in name:
            matrix.data[:, ::16] *= 6
    model.model.save_pretrained(model.path)
    spy = plugin(
        "Spy",
        engine_wrap_site=lambda site: sites.append(site),
        engine_handle_steps=lambda outline: outlines.extend(outline.sites),
    )
    with (
        open_engine(model.path, device=device, plugins=[spy], cpu_offload_gb=ALL, **SMALL),
        torch.inference_mode(),
    ):
        yield [
            (
                site,
                outline,
                torch.cat([model.model.get_submodule(each.name).weight for each in outline.modules]),
            )
            for site, outline in zip(sites, outlines, strict=True)
            if site.kind == "linear"
        ][:4]


@pytest.mark.parametrize("bits", range(3, 9))
def test_each_bit_halves_the_error_and_the_bytes_are_as_planned(bits, offloaded, monkeypatch):
    allocated, allocate = [], Target.allocate
    monkeypatch.setattr(
        Target, "allocate", lambda *given: allocated.append(allocate(*given)) or allocated[-1]
    )
    for site, outline, matrix in offloaded:
        allocated.clear()
        rounded = round_site(site, bits)
        assert sum(each.nbytes for each in (*allocated, rounded.gains)) == rounded_bytes(
            outline, bits, site.target
        )
        error = rounded(torch.eye(outline.columns, device=site.target.device), None).T.cpu() - matrix
        is_usual = torch.arange(outline.columns) % 16 > 0
        # 64 normal values span about 4.7 deviations, which gives 1.36. Unscaled, the large columns make it 4.
        assert 1 < error[:, is_usual].std() / matrix[:, is_usual].std() * (2**bits - 1) < 1.8


def test_the_worker_makes_the_copies_that_the_plan_found_room_for(device, tmp_path, monkeypatch):
    def size(self, plan, free_bytes):
        if plan.draft_source.startswith(("6-bit", "5-bit")):
            raise InsufficientMemoryError("too fine")
        return usual_size(self, plan, free_bytes)

    widths, usual_size = set(), Fitter.size
    monkeypatch.setattr(Fitter, "size", size)
    monkeypatch.setattr(
        stand_ins, "round_site", lambda site, bits: widths.add(bits) or round_site(site, bits)
    )
    with open_engine(TinyModel(tmp_path).path, device=device, **SMALL, **speculating("self")) as llm:
        assert widths == {4} and "from 4-bit copies" in str(llm.plan)


def test_a_quantized_model_drafts_from_what_its_format_decodes(device, tmp_path):
    sample = fp8_sample(tmp_path, model_of("llama"), is_chosen=is_projection)
    options = SMALL | sample.options | speculating("self", num_speculative_tokens=1)
    with open_engine(sample.model, device=device, **options) as llm:
        assert acceptance_of(llm, lambda: generate(llm, random_prompts(3, 9, 20), scored(40))) > 0.4
