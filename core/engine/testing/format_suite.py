"""The class that a format's tests inherit, with the checks of whole checkpoints and engines."""

import itertools
import os
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import ClassVar

import pytest
import torch

from engine.api.sampling_params import SamplingParams
from engine.errors import CheckpointError, UnsupportedError
from engine.plugin import LoRARequest, TensorInfo, traits
from engine.testing.adapters import write_adapter
from engine.testing.logits import check_logits
from engine.testing.probes import Meddler
from engine.testing.samples import Sample, load_reference
from engine.testing.subject import HOST, Place, Subject
from engine.testing.trait_checks import TraitChecks
from engine.testing.weight_checks import WeightChecks

_NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
_INTERPRETED = [Place("cpu", "triton", "float32")] if os.environ.get("TRITON_INTERPRET") == "1" else []
_PLACES = [
    pytest.param(place, id="-".join(place), marks=[_NEEDS_GPU] if place.device == "cuda" else [])
    for place in (
        HOST,
        *(Place("cpu", "numba", dtype) for dtype in ("float32", "bfloat16")),
        *(Place("cuda", "auto", dtype) for dtype in ("float32", "float16", "bfloat16")),
        *_INTERPRETED,
    )
]


class FormatSuite(WeightChecks, TraitChecks, ABC):
    """Name a subclass `Test...`. Its checks run on the CPU, and on a GPU if there is one.

    With `TRITON_INTERPRET=1` they also run the Triton kernels on the CPU.
    """

    format_name: ClassVar[str]

    @classmethod
    @abstractmethod
    def make_sample(cls, folder: Path) -> Sample:
        """A small model, called once with an empty folder. `write_sample` makes one."""

    @pytest.fixture(scope="class")
    @classmethod
    def sample(cls, tmp_path_factory: pytest.TempPathFactory) -> Sample:
        return cls.make_sample(tmp_path_factory.mktemp("sample"))

    @pytest.fixture(scope="class", params=_PLACES)
    @classmethod
    def subject(cls, sample: Sample, request: pytest.FixtureRequest) -> Subject:
        try:
            return Subject(cls.format_name, sample, request.param)
        except UnsupportedError as error:
            # A format may require of a device what some lack.
            if f"format {cls.format_name!r} needs" in str(error):
                pytest.skip(str(error))
            raise

    @pytest.fixture(scope="class")
    @classmethod
    def on_host(cls, sample: Sample) -> Subject:
        """For the checks that no device bears on."""
        return Subject(cls.format_name, sample, HOST)

    def test_planning_reads_no_weights(self, on_host: Subject) -> None:
        plan = on_host.plan(meddler := Meddler()).plan
        assert meddler.bytes_read <= plan.formats[on_host.format_name] // 50, "A spec may read only metadata."

    def test_a_missing_or_misshapen_tensor_is_named(self, on_host: Subject) -> None:
        def remove(name: str, listing: dict[str, TensorInfo]) -> None:
            del listing[name]

        def lengthen(name: str, listing: dict[str, TensorInfo]) -> None:
            listing[name] = replace(listing[name], shape=(*listing[name].shape, 2))

        stored = on_host.blueprint.checkpoint.list_tensors()
        for module, *_ in on_host.varieties:
            names = [name for name in stored if name.startswith(f"{module.name}.")]
            for name, damage in itertools.product(names, (remove, lengthen)):
                try:
                    spec = on_host.plan(Meddler(partial(damage, name))).skeleton.specs[module]
                except CheckpointError as error:
                    # The tensor that is gone may be the only one that told the module's format.
                    assert (module.name if damage is remove else name) in str(error)
                else:
                    assert damage is remove, f"The shape of {name} is not checked."
                    matrix = spec.load(module.whole, on_host.target).dequantize()
                    on_host.check(matrix, on_host.matrix(module), f"{module.name} without {name}")

    def test_an_unexplained_tensor_is_refused(self, on_host: Subject) -> None:
        name = f"{next(iter(on_host.specs)).name}.unheard_of"
        with pytest.raises(CheckpointError, match=name):
            on_host.plan(
                Meddler(lambda listing: listing.update({name: TensorInfo(name, (1,), torch.float16)}))
            )

    def test_logits_match_transformers(self, subject: Subject) -> None:
        with subject.open() as llm:
            check_logits(llm, {None: load_reference(subject.sample.reference)})

    def test_logits_match_peft(self, subject: Subject, tmp_path: Path) -> None:
        """Two adapters and the base model in one batch, offloaded if the format allows it.

        DoRA also reads the weights, through `lookup`.
        """
        base, plain, dora = load_reference(subject.sample.reference), tmp_path / "plain", tmp_path / "dora"
        modules = [module for site in subject.blueprint.outline.sites for module in site.modules]
        # peft has no DoRA for experts and routers.
        names = {module.name.rpartition(".")[2] for module in modules if module.kind != "router"}
        names -= {module.name.rpartition(".")[2] for module in modules if module.expert is not None}
        references: dict[LoRARequest | None, torch.nn.Module] = {
            None: base,
            LoRARequest("plain", 1, plain): write_adapter(plain, base),
            LoRARequest("dora", 2, dora): write_adapter(dora, base, 1, target_modules=names, use_dora=True),
        }
        offloaded_gib = float(subject.claims(traits.RELOCATABLE))
        with subject.open(enable_lora=True, max_loras=2, cpu_offload_gb=offloaded_gib) as llm:
            check_logits(llm, references)

    def test_dummy_weights_run(self, subject: Subject) -> None:
        params = SamplingParams(max_tokens=3, ignore_eos=True)
        with subject.open(load_format="dummy", enforce_eager=True) as llm:
            assert subject.format_name in llm.plan.formats
            assert llm.generate([[1, 2, 3]], params, use_tqdm=False)[0].outputs[0].finish_reason == "length"
