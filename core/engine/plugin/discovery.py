"""Which plugins an engine has: the installed ones, and those that `plugins=` adds or leaves out."""

import importlib.util
import inspect
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import entry_points

from engine.errors import OptionError, suggest

ENTRY_POINT_GROUP = "engine.plugins"
_LEAVE_OUT = "no:"


@dataclass(frozen=True)
class Candidate:
    name: str
    source: Callable[[], object]
    required: bool
    """It was asked for, so a failure to load it stops the engine."""

    def load(self) -> object:
        plugin = self.source()
        return plugin() if inspect.isclass(plugin) else plugin


def discover(requested: Iterable[object]) -> list[Candidate]:
    """Each request is an installed plugin's name, "no:name", an import path, a module, class or object."""
    installed = {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}
    found = {name: Candidate(name, point.load, required=False) for name, point in sorted(installed.items())}
    for request in requested:
        if not isinstance(request, str):
            name = getattr(request, "__name__", type(request).__name__)
            if name in found:
                raise OptionError(f"Two plugins are called {name!r}. Pass each one once.")
            found[name] = Candidate(name, partial(_itself, request), required=True)
        elif request.startswith(_LEAVE_OUT):
            name = request.removeprefix(_LEAVE_OUT)
            if name not in installed:
                raise OptionError(f"No plugin called {name!r} is installed.{suggest(name, installed)}")
            found.pop(name, None)
        elif request in installed:
            found[request] = Candidate(request, installed[request].load, required=True)
        elif is_importable(request.partition(":")[0]):
            found[request] = Candidate(request, partial(pkgutil.resolve_name, request), required=True)
        else:
            hint = suggest(request, installed) or (
                " `engine plugins` lists the installed ones; for a file, put its folder on PYTHONPATH."
            )
            raise OptionError(f"{request!r} is neither an installed plugin nor an importable module.{hint}")
    return list(found.values())


def is_importable(module: str) -> bool:
    """Whether a module's top-level package is installed, found without importing anything."""
    package = module.partition(".")[0]
    return package.isidentifier() and importlib.util.find_spec(package) is not None


def _itself(plugin: object) -> object:
    return plugin
