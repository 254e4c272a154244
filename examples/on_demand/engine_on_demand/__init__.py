from collections.abc import Sequence
from fnmatch import fnmatchcase

from engine.plugin import (
    Apply,
    Feature,
    Options,
    Outline,
    Placement,
    PluginInfo,
    Requirement,
    Settings,
    Site,
    WeightStore,
    hookimpl,
    traits,
)


class OnDemandOptions(Options):
    keep_on_host: str = ""
    """A pattern for the names of modules that stay in host memory, such as '*.mlp.*'."""


ON_DEMAND = Feature(
    name="on_demand",
    traits=frozenset({traits.PLACES_WEIGHTS, traits.PREFIX_SAFE, *traits.PARALLEL}),
    requires=(Requirement(traits.RELOCATABLE, ("format",), "each use copies the weight"),),
    wanted=lambda settings: bool(settings[OnDemandOptions].keep_on_host),
    way_out="leave keep_on_host unset",
)


class CopyAtEachUse(WeightStore):
    def bind(self, sites: Sequence[Site]) -> list[Apply]:
        def apply_for(site: Site) -> Apply:
            return lambda x, batch: site.product([each.copy_to_device() for each in site.weights])(x, batch)

        return [apply_for(site) for site in sites]


class ByName(Placement):
    def open_store(self) -> WeightStore:
        return CopyAtEachUse()


@hookimpl
def engine_plugin_info() -> PluginInfo:
    summary = "Copies chosen weights to the device whenever they are used"
    return PluginInfo(api_version=1, summary=summary, options=OnDemandOptions, provides=(ON_DEMAND,))


@hookimpl
def engine_place_weights(outline: Outline, settings: Settings) -> Placement:
    pattern = settings[OnDemandOptions].keep_on_host
    sites = [
        site for site in outline.sites if fnmatchcase(site.name, pattern) and not outline.is_shared(site)
    ]
    return ByName(ON_DEMAND.name, sites, buffer_bytes=max((site.nbytes for site in sites), default=0))
