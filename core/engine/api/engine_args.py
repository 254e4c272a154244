"""vLLM's ways to gather an engine's options, so that its scripts run."""

import argparse
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Self, TypeVar

from engine.api.option_flags import add_engine_options, with_dashes
from engine.loading.core_plugin import create_host
from engine.plugin import CoreOptions, Options
from engine.plugin.core_options import IGNORED_OPTIONS, REFUSED_OPTIONS
from engine.plugin.host import PluginHost

ParserT = TypeVar("ParserT", bound=argparse.ArgumentParser)


class EngineArgs:
    """The keywords of `LLM` as attributes, checked when an engine is made. `vars` has those that were set."""

    def __init__(self, model: str | os.PathLike[str] | None = None, **options: Any) -> None:
        vars(self).update(model=model, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in (defaults := _defaults(create_host())):
            raise AttributeError(f"There is no engine option {name!r}.")
        return defaults[name]

    def __repr__(self) -> str:
        shown = (f"{name}={value!r}" for name, value in vars(self).items() if name not in REFUSED_OPTIONS)
        return f"EngineArgs({', '.join(shown)})"

    @staticmethod
    def add_cli_args(parser: ParserT) -> ParserT:
        """A flag for each option of the engine and of the installed plugins."""
        host = create_host()
        num_own, defaults = len(parser._actions), _defaults(host)
        add_engine_options(parser, host, prefix="")
        for action in parser._actions[num_own:]:
            if action.dest in defaults:
                action.default = parser._defaults.get(action.dest, defaults[action.dest])
            if action.metavar in ("N", "X", "{auto,X}"):
                action.type = _as_number
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        """Leaves out the script's own arguments."""
        names = {*_defaults(create_host()), *IGNORED_OPTIONS, *REFUSED_OPTIONS}
        return cls(**{name: value for name, value in vars(args).items() if name in names})


AsyncEngineArgs = EngineArgs


class FlexibleArgumentParser(argparse.ArgumentParser):
    """Takes underscores for the dashes within a flag."""

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        words = sys.argv[1:] if args is None else args
        known = self._option_string_actions
        words = [word if word.partition("=")[0] in known else with_dashes(word) for word in words]
        return super().parse_known_args(words, namespace)


def _defaults(host: PluginHost) -> dict[str, Any]:
    declared: list[type[Options]] = [CoreOptions, *host.options]
    return {
        name: None if field.is_required() else field.get_default(call_default_factory=True)
        for options in declared
        for name, field in options.model_fields.items()
    }


def _as_number(text: str) -> object:
    """Scripts compute with their arguments. Spellings such as 32k and auto are left to the declarations."""
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text
