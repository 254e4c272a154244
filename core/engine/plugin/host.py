"""One engine's plugins: registered, checked, and called by hook name."""

import logging
import shlex
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import pluggy

from engine.errors import EngineError, PluginError, first_line, suggest
from engine.plugin import hooks
from engine.plugin.capabilities import Component
from engine.plugin.core_options import CoreOptions
from engine.plugin.discovery import discover, is_importable
from engine.plugin.hooks import API_VERSION, PluginInfo
from engine.plugin.models import Architecture
from engine.plugin.options import Options
from engine.plugin.parsers import ReasoningParser, ToolParser

logger = logging.getLogger(__name__)
_HOOK_NAMES = [name for name in vars(hooks) if name.startswith("engine_")]


@dataclass(frozen=True)
class Plugin:
    name: str
    info: PluginInfo
    hooks: tuple[str, ...]
    missing_modules: tuple[str, ...]
    architectures: tuple[Architecture, ...]

    @property
    def how_to_install(self) -> str:
        modules = ", ".join(self.missing_modules)
        if self.info.pip_requirement:
            return f"needs {modules}: pip install {shlex.quote(self.info.pip_requirement)}"
        # A package that has a module's name may be a stranger's.
        return f"cannot import {modules}: see the plugin's instructions for what to install"

    def check_available(self) -> None:
        if self.missing_modules:
            raise PluginError(f"Plugin {self.name!r} {self.how_to_install}")


class PluginHost:
    def __init__(self, core: object, requested: Iterable[object] = ()) -> None:
        self._core, self._requested = core, list(requested)
        self._manager = pluggy.PluginManager("engine")
        self._manager.add_hookspecs(hooks)
        self.plugins: list[Plugin] = []
        self.broken: dict[str, str] = {}
        self._providers: dict[tuple[str, str], Plugin] = {}
        self._register("core", core)
        for candidate in discover(self._requested):
            try:
                self._register(candidate.name, candidate.load())
            except Exception as error:
                cause = first_line(error)
                cause = cause if isinstance(error, EngineError) else f"{type(error).__name__}: {cause}"
                if candidate.required:
                    raise PluginError(f"Plugin {candidate.name!r} cannot be used. {cause}") from error
                self.broken[candidate.name] = cause
                logger.warning("Plugin %r is left out. %s", candidate.name, cause)

    def copy(self) -> "PluginHost":
        """For a second model. Plugins that were given as classes start afresh."""
        return PluginHost(self._core, [*self._requested, *(f"no:{name}" for name in self.broken)])

    @property
    def options(self) -> list[type[Options]]:
        return [plugin.info.options for plugin in self.plugins if plugin.info.options]

    @property
    def components(self) -> list[Component]:
        return [component for plugin in self.plugins for component in plugin.info.provides]

    @property
    def architectures(self) -> list[Architecture]:
        return [architecture for plugin in self.plugins for architecture in plugin.architectures]

    def list_reasoning_parsers(self) -> list[ReasoningParser]:
        with self.hooks() as call:
            return [parser for parsers in call.engine_reasoning_parsers() for parser in parsers]

    def list_tool_parsers(self) -> list[type[ToolParser]]:
        with self.hooks() as call:
            return [parser for parsers in call.engine_tool_parsers() for parser in parsers]

    def provider(self, kind: str, name: str) -> Plugin:
        if plugin := self._providers.get((kind, name)):
            return plugin
        raise PluginError(f"A plugin uses {kind} {name!r} without listing it in its PluginInfo.provides.")

    @contextmanager
    def hooks(self) -> Iterator[pluggy.HookRelay]:
        """The hooks, called so that a plugin's failure names it, or tells what it lacks."""
        try:
            yield self._manager.hook
        except (EngineError, MemoryError):
            raise
        except Exception as error:
            frames = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
            # The core's own hook wraps the others', so it is on the stack without being to blame.
            for plugin in self.plugins[1:]:
                implementation = self._manager.get_plugin(plugin.name)
                for hook in plugin.hooks:
                    if getattr(getattr(implementation, hook, None), "__code__", None) in frames:
                        plugin.check_available()
                        raise PluginError(
                            f"Plugin {plugin.name!r} failed in {hook} with {type(error).__name__}: "
                            f"{first_line(error)}. Leave it out with plugins=['no:{plugin.name}']."
                        ) from error
            raise

    def _register(self, name: str, plugin: object) -> None:
        if self._manager.is_registered(plugin):
            return
        if self._manager.has_plugin(name):
            raise PluginError("Another plugin has the same name.")
        # The version comes first, because a plugin for another one may not even fit the hooks.
        info = _read_info(plugin)
        self._check_declarations(info)
        architectures = tuple(getattr(plugin, "engine_architectures", tuple)() or ())
        try:
            self._manager.register(plugin, name)
            implemented = self._check_hooks(plugin)
            self._manager.check_pending()
        except (pluggy.PluginValidationError, PluginError) as error:
            if self._manager.is_registered(plugin):
                self._manager.unregister(plugin)
            raise PluginError(" ".join(str(error).split())) from error
        missing = tuple(module for module in info.needs_modules if not is_importable(module))
        self.plugins.append(Plugin(name, info, implemented, missing, architectures))
        self._providers |= {(part.kind, part.name): self.plugins[-1] for part in info.provides}

    def _check_hooks(self, plugin: object) -> tuple[str, ...]:
        callers = self._manager.get_hookcallers(plugin) or []
        implemented = tuple(caller.name for caller in callers)
        for caller in callers:
            optional = all(hook.optionalhook for hook in caller.get_hookimpls())
            if not caller.has_spec() and not optional:
                raise PluginError(f"There is no hook {caller.name!r}.{suggest(caller.name, _HOOK_NAMES)}")
        for name in _HOOK_NAMES:
            if hasattr(plugin, name) and name not in implemented:
                raise PluginError(f"Its {name} lacks the @hookimpl decorator.")
        return implemented

    def _check_declarations(self, info: PluginInfo) -> None:
        known: list[type[Options]] = [CoreOptions, *self.options]
        taken = {f"option {name!r}" for options in known for name in options.model_fields}
        taken |= {str(component) for component in self.components}
        declared = [f"option {name!r}" for name in (info.options.model_fields if info.options else ())]
        if clashes := [name for name in (*declared, *map(str, info.provides)) if name in taken]:
            raise PluginError(f"It declares {', '.join(clashes)}, as the core or another plugin does.")


def _read_info(plugin: object) -> PluginInfo:
    describe = getattr(plugin, "engine_plugin_info", None)
    if describe is None or not isinstance(info := describe(), PluginInfo):
        raise PluginError("It needs an engine_plugin_info hook that returns a PluginInfo.")
    if info.api_version != API_VERSION:
        older = "plugin" if info.api_version < API_VERSION else "engine"
        raise PluginError(
            f"It is written for plugin API {info.api_version}, and this engine has {API_VERSION}. "
            f"Upgrade the {older}."
        )
    return info
