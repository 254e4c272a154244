"""Loads a planned model: read each weight, join it with its neighbours and place it; then wrap."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor
from tqdm.auto import tqdm

from engine.loading.experts import stack_experts
from engine.loading.planner import Blueprint
from engine.loading.skeleton import DeclaredSite, DeclaredStage
from engine.plugin import (
    Apply,
    Batch,
    Forward,
    Module,
    Segment,
    Site,
    SiteOutline,
    Stage,
    State,
    Weight,
    WeightStore,
    Wrapper,
)

T = TypeVar("T")


def load_model(blueprint: Blueprint, store: WeightStore | None = None) -> Forward:
    """Fill the model's slots, and return its forward from `(token ids,)` to `(hidden,)`.

    The store is that of the blueprint's placement, if it has one.
    """
    with closing(blueprint.checkpoint):
        sites = _load_sites(blueprint, store)
    for block in blueprint.skeleton.blocks:
        inside = [site for name, site in sites.items() if name.startswith(f"{block.name}.")]
        _bind_stage(blueprint, block, inside)

    model = blueprint.model

    def forward(state: State, batch: Batch) -> State:
        return (model.forward(state[0], batch),)

    whole = DeclaredStage("model", "model", partial(store.forward, forward) if store else forward)
    return _bind_stage(blueprint, whole, list(sites.values()))


def _load_sites(blueprint: Blueprint, store: WeightStore | None) -> dict[str, Site]:
    """By the name of their first module."""
    skeleton, target, placement = blueprint.skeleton, blueprint.target, blueprint.placement
    for info, plus, slot in skeleton.vectors:
        slot.value = blueprint.checkpoint.read(info.name, target.device).float() + plus
    for tensor, slot in skeleton.constants:
        slot.value = tensor.to(target.device)

    stores = {site.name: store for site in placement.sites} if placement and store else {}
    weights, sites = _load_all_weights(blueprint, stores), {}
    for outline in blueprint.outline.sites:
        name, segments = outline.name, tuple(itertools.chain(*_segments(outline.modules)))
        reach = stores[name].materialize if name in stores else None
        sites[name] = Site(outline.kind, segments, weights[outline.tied_to or name], target, reach)

    on_host = [sites[name] for name in stores]
    bound = dict(zip(on_host, store.bind(on_host), strict=True)) if store else {}
    for declared, site in zip(skeleton.sites, sites.values(), strict=True):
        _bind_site(blueprint, declared, site, bound.get(site) or site.product(site.weights))
    return sites


def _load_all_weights(
    blueprint: Blueprint, stores: Mapping[str, WeightStore]
) -> dict[str, tuple[Weight, ...]]:
    def turn(site: SiteOutline) -> tuple[bool, bool]:
        # A weight passes through both memories, and may be held twice. The embedding and the head can be as
        # large as ten packed layers, so they go while both are empty. The rest of the host's go last.
        is_large, is_on_host = site.kind in ("embedding", "head"), site.name in stores
        return not is_large, is_on_host != is_large

    sites, weights = sorted((site for site in blueprint.outline.sites if not site.tied_to), key=turn), {}
    total = sum(site.nbytes for site in sites)
    with tqdm(
        desc="Loading weights", total=total, unit="B", unit_scale=True, leave=False, disable=None
    ) as bar:
        for site in sites:
            weights[site.name] = _load_weights(blueprint, site, stores.get(site.name))
            bar.update(site.nbytes)
    return weights


def _segments(modules: Sequence[Module]) -> list[list[Segment]]:
    """Those of each expert. Any other site counts as one."""
    by_expert: dict[int | None, list[Segment]] = {}
    for module in modules:
        earlier = by_expert.setdefault(module.expert, [])
        earlier.append(Segment(module, module.whole, sum(len(segment.shard.rows) for segment in earlier)))
    return list(by_expert.values())


def _load_weights(blueprint: Blueprint, site: SiteOutline, store: WeightStore | None) -> tuple[Weight, ...]:
    segments, specs = _segments(site.modules), blueprint.skeleton.specs
    loaded = (_load_and_join(blueprint, neighbours) for neighbours in segments)
    if site.kind == "grouped":
        sizes = dict(zip(site.modules, site.module_bytes, strict=True))
        headers = [[(specs[each.module].format, sizes[each.module]) for each in own] for own in segments]
        return stack_experts(loaded, headers, store.allocate if store else None)
    return tuple(_move(weight, store) if store else weight for weight in next(loaded).values())


def _move(weight: Weight, store: WeightStore) -> Weight:
    places = store.allocate(weight.tensors)
    return weight.with_tensors({name: places[name].copy_(tensor) for name, tensor in weight.tensors.items()})


def _load_and_join(blueprint: Blueprint, segments: list[Segment]) -> dict[int, Weight]:
    """By their offsets."""
    specs = blueprint.skeleton.specs
    parts = {each.offset: specs[each.module].load(each.shard, blueprint.target) for each in segments}
    first, *others = parts.values()
    joined = first.join(others) if others else None
    return parts if joined is None else {0: joined}


def _bind_site(blueprint: Blueprint, declared: DeclaredSite, site: Site, product: Apply) -> None:
    target = blueprint.target
    with blueprint.host.hooks() as hooks:
        wrappers = hooks.engine_wrap_site(site=site, plan=blueprint.plan, settings=blueprint.settings)
    apply = _wrap(blueprint, product, wrappers)
    if declared.biases:
        biases = [blueprint.checkpoint.read(bias.name, target.device) for bias in declared.biases]
        apply = partial(_add_bias, apply, torch.cat(biases).to(target.compute_dtype))
    declared.slot.value = apply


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
