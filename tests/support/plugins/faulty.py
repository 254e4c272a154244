"""Fails any step of exactly 13 tokens."""

from engine.plugin import Feature, PluginInfo, Wrapper, hookimpl, traits

FATAL_LENGTH = 13


@hookimpl
def engine_plugin_info():
    feature = Feature(name="faulty", traits=frozenset({traits.PREFIX_SAFE}), wanted=lambda settings: True)
    return PluginInfo(api_version=1, provides=(feature,))


@hookimpl
def engine_wrap_forward(scope):
    def fail(inner, state, batch):
        if len(state[0]) == FATAL_LENGTH:
            raise ZeroDivisionError("planted in a step")
        return inner(state, batch)

    return Wrapper("faulty", 0, fail) if scope.name == "model.layers.1" else None
