"""Loads a planned model: read each weight, join it with its neighbours, then wrap sites and blocks."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor
from tqdm.auto import tqdm

from engine.loading.experts import apply_stacks, stack_experts
from engine.loading.planner import Blueprint
from engine.loading.skeleton import DeclaredSite, DeclaredStage
from engine.plugin import Apply, Batch, Forward, Module, Segment, Site, Stage, State, Weight, Wrapper
from engine.plugin.sites import SiteKind

T = TypeVar("T")


def load_model(blueprint: Blueprint) -> Forward:
    """Fill the model's slots, and return its forward from `(token ids,)` to `(hidden,)`."""
    with closing(blueprint.checkpoint):
        sites = _load_sites(blueprint)
    for block in blueprint.skeleton.blocks:
        inside = [site for name, site in sites.items() if name.startswith(f"{block.name}.")]
        _bind_stage(blueprint, block, inside)

    model = blueprint.model

    def forward(state: State, batch: Batch) -> State:
        return (model.forward(state[0], batch),)

    return _bind_stage(blueprint, DeclaredStage("model", "model", forward), list(sites.values()))


def _load_sites(blueprint: Blueprint) -> dict[str, Site]:
    """By the name of their first module."""
    skeleton, device = blueprint.skeleton, blueprint.target.device
    for info, plus, slot in skeleton.vectors:
        slot.value = blueprint.checkpoint.read(info.name, device).float() + plus
    for tensor, slot in skeleton.constants:
        slot.value = tensor.to(device)

    weights, sites = _load_all_weights(blueprint), {}
    for declared in skeleton.sites:
        name, segments = declared.modules[0].name, tuple(itertools.chain(*_segments(declared.modules)))
        sites[name] = Site(declared.kind, segments, weights[declared.tied_to or name], blueprint.target)
        _bind_site(blueprint, declared, sites[name])
    return sites


def _load_all_weights(blueprint: Blueprint) -> dict[str, tuple[Weight, ...]]:
    skeleton, weights = blueprint.skeleton, {}
    total = sum(spec.nbytes(module.whole, blueprint.target) for module, spec in skeleton.specs.items())
    # A weight is held twice while it is converted, and a head can be as large as ten packed layers.
    head_first = sorted(skeleton.sites, key=lambda declared: declared.kind != "head")
    with tqdm(
        desc="Loading weights", total=total, unit="B", unit_scale=True, leave=False, disable=None
    ) as bar:
        for declared in head_first:
            if declared.tied_to is None:
                loaded = _load_weights(blueprint, declared.kind, _segments(declared.modules))
                bar.update(sum(tensor.nbytes for weight in loaded for tensor in weight.tensors.values()))
                weights[declared.modules[0].name] = loaded
    return weights


def _segments(modules: Sequence[Module]) -> list[list[Segment]]:
    """Those of each expert. Any other site counts as one."""
    by_expert: dict[int | None, list[Segment]] = {}
    for module in modules:
        earlier = by_expert.setdefault(module.expert, [])
        earlier.append(Segment(module, module.whole, sum(len(segment.shard.rows) for segment in earlier)))
    return list(by_expert.values())


def _load_weights(blueprint: Blueprint, kind: SiteKind, segments: list[list[Segment]]) -> tuple[Weight, ...]:
    loaded = [_load_and_join(blueprint, neighbours) for neighbours in segments]
    return stack_experts(loaded) if kind == "grouped" else tuple(loaded[0].values())


def _load_and_join(blueprint: Blueprint, segments: list[Segment]) -> dict[int, Weight]:
    """By their offsets."""
    specs = blueprint.skeleton.specs
    parts = {each.offset: specs[each.module].load(each.shard, blueprint.target) for each in segments}
    first, *others = parts.values()
    joined = first.join(others) if others else None
    return parts if joined is None else {0: joined}


def _bind_site(blueprint: Blueprint, declared: DeclaredSite, site: Site) -> None:
    target = blueprint.target
    with blueprint.host.hooks() as hooks:
        wrappers = hooks.engine_wrap_site(site=site, plan=blueprint.plan, settings=blueprint.settings)
    apply = _wrap(blueprint, _apply_weights(site), wrappers)
    if declared.biases:
        biases = [blueprint.checkpoint.read(bias.name, target.device) for bias in declared.biases]
        apply = partial(_add_bias, apply, torch.cat(biases).to(target.compute_dtype))
    declared.slot.value = apply


def _apply_weights(site: Site) -> Apply:
    if site.kind == "grouped":
        return apply_stacks(site)
    parts = [weight.lookup if site.kind == "embedding" else weight.apply for weight in site.weights]
    if len(parts) > 1:
        return lambda x, batch: torch.cat([part(x) for part in parts], dim=1)
    whole = parts[0]
    return lambda x, batch: whole(x)


def _add_bias(apply: Apply, bias: Tensor, x: Tensor, batch: Batch) -> Tensor:
    return apply(x, batch) + bias


def _bind_stage(blueprint: Blueprint, declared: DeclaredStage, sites: Sequence[Site]) -> Forward:
    stage = Stage(declared.kind, declared.name, tuple(sites), blueprint.target)
    with blueprint.host.hooks() as hooks:
        wrappers = hooks.engine_wrap_forward(stage=stage, plan=blueprint.plan, settings=blueprint.settings)
    declared.slot.value = _wrap(blueprint, declared.forward, wrappers)
    return declared.slot.value


def _wrap(
    blueprint: Blueprint, inner: Callable[[T, Batch], T], wrappers: Sequence[Wrapper[T]]
) -> Callable[[T, Batch], T]:
    for wrapper in sorted(wrappers, key=lambda wrapper: (wrapper.order, wrapper.feature)):
        # A wrapper of an undeclared feature would have escaped negotiation.
        blueprint.host.provider("feature", wrapper.feature)
        if wrapper.feature in blueprint.plan.features:
            inner = partial(wrapper.call, inner)
    return inner
