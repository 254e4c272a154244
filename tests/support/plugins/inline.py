"""Plugins made in a line."""

from engine.plugin import Feature, PluginInfo, hookimpl


def plugin(name, *provides, **hooks):
    """A plugin class with these components and hook functions."""
    hooks["engine_plugin_info"] = lambda: PluginInfo(api_version=1, provides=provides)
    return type(name, (), {hook: staticmethod(hookimpl(function)) for hook, function in hooks.items()})


def feature(name, **fields):
    return Feature(name=name, wanted=lambda settings: True, **fields)
