"""What every weight format must do, and what each trait that it claims or declines adds to that."""

import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import ClassVar

import pytest
import torch
from torch import Tensor

from engine.api.sampling_params import SamplingParams
from engine.errors import CheckpointError, UnsupportedError
from engine.loading.capabilities import CPU_REPLAY, CUDA_GRAPHS
from engine.loading.core_plugin import create_host
from engine.loading.dense import DenseWeight
from engine.loading.experts import stack_experts
from engine.plugin import Feature, Format, LoRARequest, Module, Requirement, Shard, TensorInfo, Weight, traits
from engine.runtime.graphs import make_capturer
from engine.testing.adapters import write_adapter
from engine.testing.logits import check_logits
from engine.testing.probes import Meddler, Temporaries, Waits, apply_as_job, holds_tensor
from engine.testing.samples import Sample, load_reference
from engine.testing.subject import Place, Subject

_HOST = Place("cpu", "torch", "float32")
_NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
_INTERPRETED = [Place("cpu", "triton", "float32")] if os.environ.get("TRITON_INTERPRET") == "1" else []
_PLACES = [
    pytest.param(place, id="-".join(place), marks=[_NEEDS_GPU] if place.device == "cuda" else [])
    for place in (
        _HOST,
        *(Place("cpu", "numba", dtype) for dtype in ("float32", "bfloat16")),
        *(Place("cuda", "auto", dtype) for dtype in ("float32", "float16", "bfloat16")),
        *_INTERPRETED,
    )
]
# Kernels tend to change at powers of two.
_TOKEN_COUNTS = (1, 2, 3, 8, 9, 17, 33, 70, 300, 1100)
_SPLITTING = Feature(
    name="splitting",
    requires=(Requirement(traits.SPLITTABLE, ("format",), "each rank loads a part"),),
    wanted=lambda settings: True,
)


class FormatSuite(ABC):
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
        return Subject(cls.format_name, sample, _HOST)

    def test_it_claims_only_traits_that_are_checked(self, on_host: Subject) -> None:
        components = create_host(on_host.sample.plugins).components
        (declared,) = (
            part for part in components if isinstance(part, Format) and part.name == self.format_name
        )
        assert {trait for trait in declared.traits if trait.startswith("engine.")} <= traits.TUNED
        assert all(spec.format.traits <= declared.traits for spec in on_host.specs.values())

    def test_planning_reads_no_weights(self, on_host: Subject) -> None:
        plan = on_host.plan(meddler := Meddler()).plan
        assert meddler.bytes_read <= plan.formats[self.format_name] // 50, "A spec may read only metadata."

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

    def test_every_weight_dequantizes_to_the_reference(self, subject: Subject) -> None:
        for module in subject.specs:
            subject.check(subject.load(module).dequantize(), subject.matrix(module), module.name)

    def test_the_plan_counts_its_bytes(self, subject: Subject) -> None:
        for module, weight in subject.examples():
            _check_bytes(subject, module, module.whole, weight)

    def test_products_of_any_number_of_tokens(self, subject: Subject) -> None:
        for module, weight in subject.examples():
            subject.check_product(weight, subject.matrix(module), module.name, _TOKEN_COUNTS)

    def test_rows_are_looked_up(self, subject: Subject) -> None:
        for module, weight in subject.examples():
            subject.check_lookup(weight, subject.matrix(module), module.name)

    def test_padding_rows_leave_the_others_alone(self, subject: Subject) -> None:
        for (module, weight), num_tokens in itertools.product(subject.examples(), (2, 40)):
            x = subject.inputs(num_tokens, module.columns)
            x[-1] = torch.nan
            expected = x[:-1].cpu().float() @ subject.matrix(module).T
            subject.check(weight.apply(x)[:-1], expected, f"apply() of {module.name} beside NaN")

    def test_applying_changes_nothing(self, subject: Subject) -> None:
        for module, weight in subject.examples():
            x = subject.inputs(3, module.columns)
            given = [x, *weight.tensors.values()]
            before, attributes = [tensor.clone() for tensor in given], set(vars(weight))
            first = weight.apply(x)
            kept = first.clone()
            weight.apply(subject.inputs(3, module.columns, seed=1))
            assert all(map(torch.equal, given, before)), "apply() wrote to its input or to a tensor."
            assert set(vars(weight)) == attributes, "apply() cached something."
            assert torch.equal(first, kept), "apply() reuses the memory of its result."

    # A shared tensor may date from an engine, which loads in this mode.
    @torch.inference_mode()
    def test_it_can_be_moved_by_its_tensors(self, subject: Subject) -> None:
        for module, weight in subject.examples():
            others = [value for name, value in vars(weight).items() if name not in ("tensors", "target")]
            others += [vars(tensor) for tensor in weight.tensors.values()]
            assert not holds_tensor(others), "A tensor is kept outside Weight.tensors."
            weight.apply(subject.inputs(1, module.columns))
            moved = weight.with_tensors({name: tensor.clone() for name, tensor in weight.tensors.items()})
            try:
                for tensor in weight.tensors.values():
                    tensor.zero_()
                subject.check_product(moved, subject.matrix(module), f"{module.name}, moved,")
            finally:
                # Weights may share a tensor, such as a table of values.
                for name, tensor in weight.tensors.items():
                    tensor.copy_(moved.tensors[name])

    def test_relocatable_means_that_the_host_can_look_rows_up(self, subject: Subject) -> None:
        if not subject.claims(traits.RELOCATABLE):
            with pytest.raises(UnsupportedError, match=f"format '{self.format_name}' lacks"):
                subject.plan(cpu_offload_gb=1)
            return
        for module, weight in subject.examples():
            tensors = {name: tensor.cpu() for name, tensor in weight.tensors.items()}
            moved = replace(weight.with_tensors(tensors), target=subject.target.on_host())
            rows = torch.tensor([module.rows - 1, 0], dtype=torch.int32)
            found = moved.lookup(rows).to(subject.target.device)
            subject.check(found, subject.matrix(module)[rows], f"lookup() of {module.name} on the host")
            if module.kind == "embedding":
                loaded = subject.specs[module].load(module.whole, subject.target.on_host())
                found = replace(loaded, target=subject.target).copy_to_device().lookup(rows.to(found.device))
                subject.check(found, subject.matrix(module)[rows], f"{module.name}, loaded on the host,")

    def test_cpu_readable_means_that_the_cpu_multiplies_the_same_bytes(self, subject: Subject) -> None:
        if subject.claims(traits.RELOCATABLE):
            plan = subject.plan(cpu_offload_gb=1, cpu_compute_share=1).plan
            assert "cpu_compute" in (plan.features if subject.claims(traits.CPU_READABLE) else plan.fallbacks)
        if not subject.claims(traits.CPU_READABLE):
            return
        for module, weight in subject.examples():
            moved = weight.with_tensors({name: each.cpu() for name, each in weight.tensors.items()}).for_cpu()
            x = torch.zeros(1, module.columns, dtype=torch.float32, device="cpu")
            moved.apply(x)
            with Temporaries() as temporaries:
                moved.apply(x)
            assert temporaries.nbytes < module.rows * module.columns, f"The CPU unpacks {module.name}."
            x.copy_(subject.inputs(1, module.columns))
            found, expected = apply_as_job(moved, x), x @ subject.matrix(module).T
            subject.check(found, expected, f"apply() of {module.name} on the CPU", moved.target)

    def test_it_ignores_torchs_defaults(self, subject: Subject) -> None:
        module = next(iter(subject.specs))
        x, default = subject.inputs(3, module.columns), torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            weight = subject.load(module)
            with torch.device("meta"):
                result = weight.apply(x)
        finally:
            torch.set_default_dtype(default)
        _check_bytes(subject, module, module.whole, weight)
        subject.check(result, x.cpu().float() @ subject.matrix(module).T, f"apply() of {module.name}")

    def test_it_joins_rightly_or_declines(self, subject: Subject) -> None:
        firsts = [modules[0] for modules in subject.varieties]
        candidates = [modules[:3] for modules in subject.varieties if len(modules) > 1]
        candidates += [[a, b] for a, b in itertools.permutations(firsts, 2) if a.columns == b.columns]
        candidates += [
            list(site.modules) for site in subject.blueprint.skeleton.sites[:5] if site.kind == "linear"
        ]
        for modules in candidates:
            if len(modules) > 1 and all(module in subject.specs for module in modules):
                first, *others = map(subject.load, modules)
                if joined := first.join(others):
                    names = " and ".join(module.name for module in modules)
                    matrix = torch.cat(list(map(subject.matrix, modules)))
                    subject.check_product(joined, matrix, names)
                    subject.check_lookup(joined, matrix, names)

        matrix = subject.matrix(firsts[0])
        foreign = DenseWeight(
            {"weight": matrix.to(subject.target.device, subject.target.dtype)}, subject.target
        )
        if joined := subject.load(firsts[0]).join([foreign]):
            subject.check_product(joined, matrix.repeat(2, 1), f"{firsts[0].name} and a dense weight")

    def test_its_weights_serve_as_experts(self, subject: Subject) -> None:
        for modules, num_tokens in itertools.product(subject.varieties, (1, 5, 150)):
            experts = [modules[-1], modules[0], modules[len(modules) // 2], modules[0]]
            stacks = stack_experts([{0: subject.load(module)} for module in experts], [None] * len(experts))
            routing = subject.route(num_tokens, len(experts), top_k=2)
            chosen = routing.experts.flatten().cpu()
            # Expert 1 is elsewhere, and the others are in one another's slots.
            slots = torch.tensor([2, -1, 0, 1], dtype=torch.int32)
            if len(stacks) == 1 and num_tokens == 5:
                stacks = (replace(stacks[0], slots=slots.to(subject.target.device)),)
                chosen = slots[chosen].where(chosen >= 0, -1)
            matrices = list(map(subject.matrix, experts))
            for num_rows in (num_tokens, len(chosen)):
                x = subject.inputs(num_rows, modules[0].columns)
                by_pair = x.cpu().float().repeat_interleave(len(chosen) // num_rows, 0)
                expected = sum(
                    (chosen == slot)[:, None] * (by_pair @ each.T) for slot, each in enumerate(matrices)
                )
                result = torch.stack([stack.apply_grouped(x, routing) for stack in stacks]).sum(0)
                subject.check(result, torch.as_tensor(expected), f"apply_stack() of {modules[0].name}")

    def test_splittable_means_that_shards_make_up_the_whole(self, subject: Subject) -> None:
        if not subject.claims(traits.SPLITTABLE):
            with pytest.raises(UnsupportedError, match=f"format '{self.format_name}' lacks"):
                subject.plan(Meddler(features=(_SPLITTING,)))
            return
        subject.plan(Meddler(features=(_SPLITTING,)))
        cut_axes = set()
        for module, *_ in subject.varieties:
            rows, columns = map(_cut, (module.rows, module.columns), subject.specs[module].granularity)
            cut_axes |= {axis for axis, parts in enumerate((rows, columns)) if len(parts) > 1}
            whole = module.whole
            shards = [
                *(Shard(part, whole.columns) for part in rows),
                *(Shard(whole.rows, part) for part in columns),
            ]
            for shard in [*shards, Shard(rows[-1], columns[-1])]:
                weight = subject.load(module, shard)
                subject.check_product(weight, subject.matrix(module, shard), f"{shard} of {module.name}")
                _check_bytes(subject, module, shard, weight)
        assert cut_axes == {0, 1}, "The sample is too small to be cut on both axes at this granularity."

    def test_replayable_means_that_products_can_be_captured(self, subject: Subject) -> None:
        target = subject.target
        graphs, trait = _graphs_for(subject)
        if target.kernel_set != ("numba" if graphs is CPU_REPLAY else "triton"):
            pytest.skip("these kernels are never captured")
        plan = subject.blueprint.plan
        assert graphs.name in (plan.features if subject.claims(trait) else plan.fallbacks)
        for module, x, product in _products(subject) if subject.claims(trait) else ():
            product()
            with Temporaries() as temporaries:
                product()
            # A recording keeps every temporary, whereas graphs share their memory.
            if graphs is CPU_REPLAY:
                assert temporaries.nbytes < module.rows * module.columns, f"A product unpacks {module.name}."
            with torch.no_grad():
                graph = make_capturer(target.device)(product)
            x.copy_(subject.inputs(1, module.columns, seed=1))
            graph.replay()
            subject.check(graph.output, product().cpu().float(), f"A replayed product of {module.name}")

    def test_graph_safe_means_that_products_never_wait(self, subject: Subject) -> None:
        if subject.target.kernel_set == "numba" or not subject.claims(traits.GRAPH_SAFE):
            pytest.skip("no graph captures this")
        for module, weight in subject.examples():
            x = subject.inputs(2, module.columns)
            rows = torch.zeros(2, dtype=torch.int32, device=x.device)
            with Waits(x.device) as waits:
                weight.apply(x)
                weight.lookup(rows)
            assert not waits.calls, f"Using {module.name} waits for the device."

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
            assert self.format_name in llm.plan.formats
            assert llm.generate([[1, 2, 3]], params, use_tqdm=False)[0].outputs[0].finish_reason == "length"


def _check_bytes(subject: Subject, module: Module, shard: Shard, weight: Weight) -> None:
    tensors = weight.tensors.values()
    assert all(tensor.device == subject.target.device and tensor.is_contiguous() for tensor in tensors)
    held = sum(tensor.untyped_storage().nbytes() for tensor in tensors)
    assert held == sum(tensor.nbytes for tensor in tensors), "A tensor is a view that keeps more alive."
    assert subject.specs[module].nbytes(shard, subject.target) == held, f"nbytes() of {module.name} is wrong."


def _cut(size: int, granularity: int) -> list[range]:
    """Up to three uneven parts."""
    units = -(-size // granularity)
    edges = sorted({0, granularity * (units // 5 or 1), granularity * (units * 3 // 5 + 1)})
    return list(
        itertools.starmap(range, itertools.pairwise([*(edge for edge in edges if edge < size), size]))
    )


def _graphs_for(subject: Subject) -> tuple[Feature, str]:
    graphs = CPU_REPLAY if subject.target.device.type == "cpu" else CUDA_GRAPHS
    return graphs, graphs.requires[0].trait


def _products(subject: Subject) -> Iterator[tuple[Module, Tensor, Callable[[], Tensor]]]:
    """Of each variety, as a layer and as experts, with the input that it reads."""
    routing = subject.route(1, 2, top_k=2)
    for module, weight in subject.examples():
        x = subject.inputs(1, module.columns)
        yield module, x, partial(weight.apply, x)
        x = subject.inputs(1, module.columns)
        yield module, x, partial(stack_experts([{0: weight}] * 2, [None] * 2)[0].apply_grouped, x, routing)
