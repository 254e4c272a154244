"""The hooks. They run at start-up and return objects that the engine then calls directly.

A *front* hook runs where requests are admitted, a *worker* hook where the weights live. Each process builds
its own plugins, so a hook marked *both* must give the same answer in each.

Hooks see the plan as it stands before loading. On a GPU, the worker places the weights again for the memory
that is really free, and measuring then corrects the activations and the KV cache's size. That can shorten
`max_model_len`, but never lengthen it. The hooks on memory may be called several times, with different plans.

With several ranks, the hooks on memory and the worker's get the outline and the plan of one rank. The front
calls those on memory for every rank.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import pluggy

from engine.plugin.adapters import Adapter
from engine.plugin.capabilities import Component
from engine.plugin.checkpoint import Checkpoint
from engine.plugin.handlers import RequestHandler, StepHandler
from engine.plugin.models import Architecture
from engine.plugin.options import Options
from engine.plugin.outline import Outline
from engine.plugin.parsers import ReasoningParser, ToolParser
from engine.plugin.placement import Placement, Room
from engine.plugin.plan import Plan
from engine.plugin.settings import Settings
from engine.plugin.sites import Scope, Site, State, Wrapper
from engine.plugin.speculation import Speculation
from engine.plugin.weights import Module, WeightSpec

if TYPE_CHECKING:
    from torch import Tensor

API_VERSION = 1
hookspec = pluggy.HookspecMarker("engine")
hookimpl = pluggy.HookimplMarker("engine")
Hooks: TypeAlias = Callable[[], AbstractContextManager[pluggy.HookRelay]]
"""Lets a plugin call hooks itself: `with hooks() as call: call.engine_read_adapter(...)`."""


@dataclass(frozen=True, kw_only=True)
class PluginInfo:
    api_version: int
    """The number that the plugin was written for. Write it out; do not import it."""
    summary: str = ""
    options: type[Options] | None = None
    provides: tuple[Component, ...] = ()
    """Its formats and features."""
    needs_modules: tuple[str, ...] = ()
    """Modules that the plugin imports only once it is used. Without them it is listed as unavailable."""
    pip_requirement: str = ""
    """What to install to get those modules. Without it, users are told only the modules' names."""


@hookspec
def engine_plugin_info() -> PluginInfo:
    """Both; required. Declare the plugin's version, options and capabilities, without importing torch."""
    raise NotImplementedError


@hookspec
def engine_architectures() -> Iterable[Architecture]:
    """Both. Add architectures to the model registry."""
    raise NotImplementedError


@hookspec
def engine_reasoning_parsers() -> Iterable[ReasoningParser]:
    """Front. Add markers of thinking. They are tried before the built-in ones, by name or by template."""
    raise NotImplementedError


@hookspec
def engine_tool_parsers() -> Iterable[type[ToolParser]]:
    """Front. Add forms of tool calls. They are tried before the built-in ones, by name or by template."""
    raise NotImplementedError


@hookspec(firstresult=True)
def engine_expect_argument(name: str) -> Mapping[str, object] | None:
    """Front. Requests will bring this keyword of `generate`. If it is the plugin's, the options it needs."""


@hookspec(firstresult=True)
def engine_open_checkpoint(settings: Settings) -> Checkpoint | None:
    """Both. Open `settings.core.model` if it is this plugin's kind of file, reading only headers."""


@hookspec
def engine_amend_config(entries: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """Both. Entries to replace those of config.json, such as a format's own spelling of the model type."""


@hookspec
def engine_load_weight(module: Module, checkpoint: Checkpoint, settings: Settings) -> WeightSpec | None:
    """Both. Claim a module, calling `checkpoint.expect` for each tensor used. Unclaimed ones are dense."""


@hookspec
def engine_speculate(outline: Outline, plan: Plan, settings: Settings) -> Speculation | None:
    """Both. Propose tokens for the engine to verify. One plugin may do so. The plan has no KV cache yet."""


@hookspec
def engine_reserve_memory(
    outline: Outline, plan: Plan, settings: Settings, hooks: Hooks
) -> Mapping[str, int] | None:
    """Both. The device's bytes that each of the plugin's features will hold. The plan has no KV cache yet."""


@hookspec
def engine_place_weights(outline: Outline, plan: Plan, room: Room, settings: Settings) -> Placement | None:
    """Both. Keep some weights on the host. Only one plugin may do so."""


@hookspec
def engine_advise_on_memory(
    outline: Outline, plan: Plan, room: Room, settings: Settings
) -> Mapping[str, str] | None:
    """Both. The plan does not fit. By feature, a setting with which it would, to follow "To run, "."""


@hookspec
def engine_check_plan(plan: Plan, settings: Settings) -> str | None:
    """Both. Veto the plan before any weight is read, by returning the reason and the setting to change."""


@hookspec
def engine_handle_requests(
    outline: Outline, plan: Plan, settings: Settings, hooks: Hooks
) -> RequestHandler[Any, Any] | None:
    """Front. Take part in admitting requests. It is called once for each replica, before weights are read."""


@hookspec
def engine_handle_steps(
    outline: Outline, plan: Plan, settings: Settings, speculation: Speculation | None
) -> StepHandler[Any] | None:
    """Worker. Prepare each step for the plugin's wrappers. It is called before anything is wrapped.

    `speculation` is the one that this rank was planned with, whichever plugin gave it.
    """


@hookspec(firstresult=True)
def engine_read_adapter(reference: str, outline: Outline, settings: Settings) -> Adapter | None:
    """Both, and also while serving. Read an adapter, if it is this plugin's kind of file."""


@hookspec
def engine_wrap_site(site: Site, plan: Plan, settings: Settings) -> Wrapper[Tensor] | None:
    """Worker. Wrap the application of a weight, to add to its output or to replace it."""


@hookspec
def engine_wrap_forward(scope: Scope, plan: Plan, settings: Settings) -> Wrapper[State] | None:
    """Worker. Wrap the forward of a block or of the whole model."""
