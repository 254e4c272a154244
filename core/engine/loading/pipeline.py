"""Loads a planned model: read each weight, join it with its neighbours and place it; then wrap."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor
from tqdm.auto import tqdm

from engine.loading.blueprint import Blueprint
from engine.loading.experts import stack_experts
from engine.loading.rejoining import rejoined
from engine.loading.skeleton import DeclaredSite
from engine.plugin import (
    Apply,
    Batch,
    Forward,
    Peers,
    Scope,
    Segment,
    Site,
    SiteOutline,
    State,
    Weight,
    WeightStore,
    Wrapper,
)
from engine.plugin.peers import ALONE

T = TypeVar("T")


def load_model(blueprint: Blueprint, store: WeightStore | None = None, peers: Peers = ALONE) -> Forward:
    """Fill the slots of this rank's share, and return its forward, as `Scope` describes it.

    The store is that of the blueprint's placement, if it has one.
    """
    with closing(blueprint.checkpoint):
        sites = _load_sites(blueprint, store, peers)
    model, declared, layers = blueprint.model, blueprint.skeleton.blocks, blueprint.share.layers
    blocks = []
    for name, inner in declared[layers.start : layers.stop]:
        inside = tuple(site for site_name, site in sites.items() if site_name.startswith(f"{name}."))
        blocks.append(_wrap_scope(blueprint, Scope("block", name, inside, blueprint.target), inner))
    is_first, is_last = layers.start == 0, layers.stop == len(declared)

    def forward(state: State, batch: Batch) -> State:
        state = model.enter(state[0], batch) if is_first else state
        for block in blocks:
            state = block(state, batch)
        return (model.leave(state, batch),) if is_last else state

    whole = Scope("model", "model", tuple(sites.values()), blueprint.target)
    return _wrap_scope(blueprint, whole, partial(store.forward, forward) if store else forward)


def _load_sites(blueprint: Blueprint, store: WeightStore | None, peers: Peers) -> dict[str, Site]:
    """By the name of their first module."""
    share, target, placement = blueprint.share, blueprint.target, blueprint.placement
    for vector, spans in share.vectors.items():
        whole = blueprint.checkpoint.read(vector.info.name, target.device).float()
        part = torch.cat([whole[span.start : span.stop] for span in spans])
        vector.slot.value = (part + vector.plus) * vector.times
    for tensor, slot in blueprint.skeleton.constants:
        slot.value = tensor.to(target.device)

    stores = {site.name: store for site in placement.sites} if placement and store else {}
    weights, sites = _load_all_weights(blueprint, stores), {}
    for outline in share.sites.values():
        reach = stores[outline.name].materialize if outline.name in stores else None
        own = weights[outline.tied_to or outline.name]
        sites[outline.name] = Site(outline.kind, outline.segments, own, target, reach, peers)

    on_host = [sites[name] for name in stores]
    bound = dict(zip(on_host, store.bind(on_host), strict=True)) if store else {}
    for declared, site in zip(share.sites, sites.values(), strict=True):
        product = bound.get(site) or site.product(site.weights)
        declared.slot.value = _complete(blueprint, site, product, declared.is_summed)
    return sites


def _load_all_weights(
    blueprint: Blueprint, stores: Mapping[str, WeightStore]
) -> dict[str, tuple[Weight, ...]]:
    def turn(site: DeclaredSite) -> tuple[bool, bool]:
        # A weight passes through both memories, and may be held twice. The embedding and the head can be as
        # large as ten packed layers, so they go while both are empty. The rest of the host's go last.
        is_large, is_on_host = site.kind in ("embedding", "head"), site.name in stores
        return not is_large, is_on_host != is_large

    sites, weights = {key: site for key, site in blueprint.share.sites.items() if not site.tied_to}, {}
    total, hidden = sum(site.nbytes for site in sites.values()), blueprint.plan.hides_progress
    with tqdm(
        desc="Loading weights", total=total, unit="B", unit_scale=True, leave=False, disable=hidden
    ) as bar:
        for declared in sorted(sites, key=turn):
            site = sites[declared]
            weights[site.name] = _load_weights(blueprint, declared, site, stores.get(site.name))
            bar.update(site.nbytes)
    return weights


def _load_weights(
    blueprint: Blueprint, declared: DeclaredSite, site: SiteOutline, store: WeightStore | None
) -> tuple[Weight, ...]:
    spec_of = partial(blueprint.skeleton.spec_of, declared)
    # Repacking holds it twice. Gemma 4's second embedding is larger than the rest of a small card's share.
    if store and site.kind == "embedding" and 2 * site.nbytes > blueprint.plan.device_bytes:
        (whole,) = site.segments
        weight = spec_of(whole.module).load(whole.shard, blueprint.target.on_host())
        return (replace(_move(weight, store), target=blueprint.target),)

    def load_and_join(segments: list[Segment]) -> dict[int, Weight]:
        parts = {each.offset: spec_of(each.module).load(each.shard, blueprint.target) for each in segments}
        first, *others = parts.values()
        joined = first.join(others) if others else None
        return parts if joined is None else {0: joined}

    # Any site that is not grouped counts as one expert.
    experts = [list(own) for _, own in itertools.groupby(site.segments, lambda each: each.module.expert)]
    if site.kind == "grouped":
        sizes = dict(zip(site.segments, site.segment_bytes, strict=True))
        headers = [[(spec_of(each.module).format, sizes[each]) for each in own] for own in experts]
        return stack_experts(map(load_and_join, experts), headers, store.allocate if store else None)
    return tuple(_move(weight, store) if store else weight for weight in load_and_join(experts[0]).values())


def _move(weight: Weight, store: WeightStore) -> Weight:
    places = store.allocate(weight.tensors)
    return weight.with_tensors({name: places[name].copy_(tensor) for name, tensor in weight.tensors.items()})


def _complete(blueprint: Blueprint, site: Site, product: Apply, is_summed: bool) -> Apply:
    """Wrappers go round the product, then comes what the other ranks have computed, and then the bias."""
    target, read = blueprint.target, blueprint.checkpoint.read
    with blueprint.host.hooks() as hooks:
        wrappers = hooks.engine_wrap_site(site=site, plan=blueprint.plan, settings=blueprint.settings)
    apply = _wrap(blueprint, product, wrappers)
    if is_summed:
        apply = rejoined(site, apply, blueprint.share.vocabulary_widths)
    if not site.segments[0].module.has_bias:
        return apply
    biases = [read(f"{each.module.name}.bias", target.device, each.shard.rows) for each in site.segments]
    return partial(_add_bias, apply, torch.cat(biases).to(target.compute_dtype))


def _add_bias(apply: Apply, bias: Tensor, x: Tensor, batch: Batch) -> Tensor:
    return apply(x, batch) + bias


def _wrap_scope(blueprint: Blueprint, scope: Scope, forward: Forward) -> Forward:
    with blueprint.host.hooks() as hooks:
        wrappers = hooks.engine_wrap_forward(scope=scope, plan=blueprint.plan, settings=blueprint.settings)
    return _wrap(blueprint, forward, wrappers)


def _wrap(
    blueprint: Blueprint, inner: Callable[[T, Batch], T], wrappers: Sequence[Wrapper[T]]
) -> Callable[[T, Batch], T]:
    for wrapper in sorted(wrappers, key=lambda wrapper: (wrapper.order, wrapper.feature)):
        # A wrapper of an undeclared feature would have escaped negotiation.
        blueprint.host.provider("feature", wrapper.feature)
        if wrapper.feature in blueprint.plan.features:
            inner = partial(wrapper.call, inner)
    return inner
