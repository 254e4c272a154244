"""An engine's options, checked against what the core and the plugins declare."""

import logging
from collections.abc import Iterable, Mapping
from typing import TypeVar, cast

from pydantic import ValidationError

from engine.errors import OptionError, suggest
from engine.plugin.core_options import IGNORED_ONLY_AT, IGNORED_OPTIONS, REFUSED_OPTIONS, CoreOptions
from engine.plugin.options import Options, explain

logger = logging.getLogger(__name__)
OptionsT = TypeVar("OptionsT", bound=Options)


class Settings:
    """`settings.core` holds the core's options, and `settings[MyOptions]` a plugin's.

    Internal, and free to change: `__init__` and `as_values`.
    """

    def __init__(self, values: Mapping[str, object], plugin_options: Iterable[type[Options]] = ()) -> None:
        declared: list[type[Options]] = [CoreOptions, *plugin_options]
        for options in declared:
            values = options.respell(values)
        known = {name for options in declared for name in options.model_fields}
        problems = [
            problem
            for name in values
            if name not in known and (problem := _objection(name, values[name], known))
        ]
        self._parsed: dict[type[Options], Options] = {}
        for options in declared:
            # As in vLLM, None asks for the default. A seed of None means a random one.
            given = {
                name: value
                for name, value in values.items()
                if name in options.model_fields and (value is not None or name == "seed")
            }
            try:
                self._parsed[options] = options.model_validate(given)
            except ValidationError as error:
                problems.append(explain(error))
        if problems:
            raise OptionError(" ".join(problems))
        if ignored := [name for name in values if name not in known]:
            logger.warning("Accepted, but without effect here: %s.", ", ".join(ignored))
        self.core = self[CoreOptions]

    def __getitem__(self, options: type[OptionsT]) -> OptionsT:
        return cast(OptionsT, self._parsed[options])

    def as_values(self) -> dict[str, object]:
        """Plain values from which another process rebuilds the same settings."""
        return {
            name: value
            for parsed in self._parsed.values()
            for name, value in parsed.model_dump(exclude_unset=True).items()
        }


def _objection(name: str, value: object, known: set[str]) -> str | None:
    if name in REFUSED_OPTIONS:
        return None if value is None else f"{name} is not supported. {REFUSED_OPTIONS[name]}."
    if name not in IGNORED_OPTIONS:
        hint = (
            suggest(name.removeprefix("torch_"), known, closeness=0.7)
            or " `engine plan --help` lists those of the engine and its plugins."
        )
        return f"Unknown option {name!r}.{hint}"
    if name in IGNORED_ONLY_AT and value not in (None, IGNORED_ONLY_AT[name]):
        return f"{name}: only {IGNORED_ONLY_AT[name]!r} is supported (got {value!r})."
    return None
