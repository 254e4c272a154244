"""Makes flags of declared options and of sampling parameters. Their declarations check the values."""

from __future__ import annotations

import argparse
import typing
from collections.abc import Collection, Iterator, Mapping
from dataclasses import is_dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from engine.api.sampling_params import SamplingParams, with_defaults
from engine.errors import OptionError
from engine.plugin import CoreOptions
from engine.plugin.core_options import IGNORED_OPTIONS, IGNORED_SWITCHES

if TYPE_CHECKING:
    from pydantic import BaseModel
    from pydantic.fields import FieldInfo

    from engine.plugin.host import PluginHost

NOT_PLAIN_TEXT = frozenset({"n", "logprobs", "prompt_logprobs", "logprob_token_ids", "detokenize"})
"""Sampling parameters whose results one stream of text cannot show."""
_OPTION, _SAMPLING = "option:", "sampling:"


def add_engine_flags(
    parser: argparse.ArgumentParser, host: PluginHost, model_help: str | None = None
) -> None:
    parser.add_argument("model", nargs="?", help=model_help or CoreOptions.model_fields["model"].description)
    add_option_flags(parser, "engine options", CoreOptions)
    for plugin in host.plugins:
        if plugin.info.options:
            add_option_flags(parser, f"options of {plugin.name}", plugin.info.options)
    _add_ignored_flags(parser)


def add_option_flags(parser: argparse.ArgumentParser, title: str, declaration: type[BaseModel]) -> None:
    _add_fields(parser.add_argument_group(title), declaration, _OPTION)


def _add_ignored_flags(parser: argparse.ArgumentParser) -> None:
    for name in IGNORED_OPTIONS:
        action: Any = argparse.BooleanOptionalAction if name in IGNORED_SWITCHES else "store"
        parser.add_argument(
            flag_for(name),
            dest=_OPTION + name,
            action=action,
            default=argparse.SUPPRESS,
            help=argparse.SUPPRESS,
        )


def add_sampling_flags(parser: argparse.ArgumentParser, leave_out: Collection[str] = ()) -> None:
    group = parser.add_argument_group(
        "sampling", "The defaults are those of the model's generation_config.json."
    )
    # The engine's --seed seeds every request.
    _add_fields(group, SamplingParams, _SAMPLING, {"seed", "output_kind", *leave_out}, shows_defaults=False)


def given_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return _given(arguments, _OPTION)


def engine_options(
    arguments: argparse.Namespace, defaults: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    given = given_options(arguments)
    options = {**(defaults or {}), **given} | ({} if arguments.model is None else {"model": arguments.model})
    if "model" not in options or (arguments.model is not None and "model" in given):
        raise OptionError("Name the model once: before the flags, or with --model.")
    return options


def sampling_values(arguments: argparse.Namespace) -> dict[str, Any]:
    """The parameters given. They are checked here as well, so that a slip shows before the model loads."""
    values = _given(arguments, _SAMPLING)
    if values.get("max_tokens", "").lower() == "none":
        values["max_tokens"] = None
    with_defaults(SamplingParams(), values, max_tokens=None)
    return values


def _given(arguments: argparse.Namespace, prefix: str) -> dict[str, Any]:
    return {
        name.removeprefix(prefix): value for name, value in vars(arguments).items() if name.startswith(prefix)
    }


def flag_for(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _add_fields(
    group: argparse._ArgumentGroup,
    declaration: type[BaseModel],
    prefix: str,
    leave_out: Collection[str] = (),
    shows_defaults: bool = True,
) -> None:
    for name, field in declaration.model_fields.items():
        if name in leave_out:
            continue
        short = field.json_schema_extra.get("flag") if isinstance(field.json_schema_extra, dict) else None
        text = field.description or ""
        if (
            shows_defaults
            and not field.is_required()
            and field.default is not None
            and not field.default_factory
        ):
            text += f" Default: {field.default}."
        add = partial(
            group.add_argument,
            dest=prefix + name,
            default=argparse.SUPPRESS,
            help=text.replace("%", "%%"),
            **_shape(field),
        )
        try:
            add(*([str(short)] if short else []), flag_for(name))
        except argparse.ArgumentError:
            # A plugin cannot know every command's own flags.
            add(flag_for(f"plugin_{name}"))


def _shape(field: FieldInfo) -> dict[str, Any]:
    parts = list(_parts(field.annotation))
    if bool in parts:
        return {"action": argparse.BooleanOptionalAction}
    is_json = dict in parts or any(is_dataclass(part) or hasattr(part, "model_fields") for part in parts)
    metavar = "JSON" if is_json else "N" if int in parts else "X" if float in parts else "TEXT"
    if choices := [part for part in parts if isinstance(part, str)]:
        metavar = f"{{{','.join([*choices, metavar] if metavar in ('N', 'X') else choices)}}}"
    return {"metavar": metavar} | ({"action": "extend", "nargs": "+"} if list in parts else {})


def _parts(annotation: object) -> Iterator[object]:
    """Every type and literal that an annotation is built from."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    yield origin or annotation
    for argument in arguments[:1] if origin is typing.Annotated else arguments:
        yield from _parts(argument)
