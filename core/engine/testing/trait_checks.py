"""A trait that a format claims must hold, and one that it declines must lead to a fallback or a refusal."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import Tensor

from engine.errors import UnsupportedError
from engine.loading.capabilities import CPU_REPLAY, CUDA_GRAPHS
from engine.loading.core_plugin import create_host
from engine.loading.experts import stack_experts
from engine.plugin import Feature, Format, Module, Requirement, Shard, traits
from engine.runtime.graphs import make_capturer
from engine.testing.probes import Meddler, Temporaries, Waits, apply_as_job
from engine.testing.subject import Subject

_SPLITTING = Feature(
    name="splitting",
    requires=(Requirement(traits.SPLITTABLE, ("format",), "each rank loads a part"),),
    wanted=lambda settings: True,
)


class TraitChecks:
    def test_it_claims_only_traits_that_are_checked(self, on_host: Subject) -> None:
        components = create_host(on_host.sample.plugins).components
        (declared,) = (
            part for part in components if isinstance(part, Format) and part.name == on_host.format_name
        )
        assert {trait for trait in declared.traits if trait.startswith("engine.")} <= traits.TUNED
        assert all(spec.format.traits <= declared.traits for spec in on_host.specs.values())

    def test_relocatable_means_that_the_host_can_look_rows_up(self, subject: Subject) -> None:
        if not subject.claims(traits.RELOCATABLE):
            with pytest.raises(UnsupportedError, match=f"format '{subject.format_name}' lacks"):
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

    def test_splittable_means_that_shards_make_up_the_whole(self, subject: Subject) -> None:
        if not subject.claims(traits.SPLITTABLE):
            with pytest.raises(UnsupportedError, match=f"format '{subject.format_name}' lacks"):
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
                subject.check_bytes(module, shard, weight)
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
