"""Both kinds of wrapper: one scales the values of attention, the other shifts a block's output."""

import torch

from engine.plugin import Feature, Options, PluginInfo, Requirement, Wrapper, hookimpl, traits


class SteerOptions(Options):
    steer_by: float = 0.0
    """How hard to steer."""


STEER = Feature(
    name="steer",
    traits=frozenset({traits.GRAPH_SAFE, traits.REPLAY_SAFE, traits.PREFIX_SAFE}),
    wanted=lambda settings: settings[SteerOptions].steer_by != 0,
    way_out="set steer_by=0",
    requires=(Requirement(traits.PREFIX_SAFE, ("model",), "steering is cached with the prefix"),),
)


@hookimpl
def engine_plugin_info():
    return PluginInfo(api_version=1, options=SteerOptions, provides=(STEER,))


@hookimpl
def engine_wrap_site(site, settings):
    values = [segment for segment in site.segments if segment.module.name.endswith("v_proj")]
    if not values:
        return None
    width = sum(len(segment.shard.rows) for segment in site.segments)
    factors = torch.ones(width, dtype=site.target.compute_dtype, device=site.target.device)
    factors[values[0].offset :][: len(values[0].shard.rows)] += settings[SteerOptions].steer_by
    return Wrapper("steer", 0, lambda inner, x, batch: inner(x, batch) * factors)


@hookimpl
def engine_wrap_forward(scope, settings):
    def shift(inner, state, batch):
        update, residual = inner(state, batch)
        return update + settings[SteerOptions].steer_by, residual

    return Wrapper("steer", 0, shift) if scope.name == "model.layers.0" else None
