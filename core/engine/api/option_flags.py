"""Makes flags of declarations, which later check the values."""

from __future__ import annotations

import argparse
import re
import typing
from collections.abc import Collection, Iterator
from dataclasses import is_dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from engine.plugin import CoreOptions
from engine.plugin.core_options import IGNORED_OPTIONS, IGNORED_SWITCHES, REFUSED_OPTIONS
from engine.plugin.options import Bytes

if TYPE_CHECKING:
    from pydantic import BaseModel
    from pydantic.fields import FieldInfo

    from engine.plugin.host import PluginHost


def add_engine_options(parser: argparse.ArgumentParser, host: PluginHost, prefix: str) -> None:
    """A flag that is given is stored under its option's name, after the prefix."""
    add_fields(parser.add_argument_group("engine options"), CoreOptions, prefix)
    for plugin in host.plugins:
        if plugin.info.options:
            add_fields(parser.add_argument_group(f"options of {plugin.name}"), plugin.info.options, prefix)
    for name in (*IGNORED_OPTIONS, *REFUSED_OPTIONS):
        action: Any = argparse.BooleanOptionalAction if name in IGNORED_SWITCHES else "store"
        parser.add_argument(
            flag_for(name),
            dest=prefix + name,
            action=action,
            default=argparse.SUPPRESS,
            help=argparse.SUPPRESS,
        )


def with_dashes(word: str) -> str:
    return re.sub(r"^--[\w-]+(?==|$)", lambda flag: flag[0].replace("_", "-"), word)


def flag_for(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def add_fields(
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
    if Bytes in typing.get_args(field.annotation):
        metavar = "SIZE"
    elif tuple in parts and list not in parts:
        metavar += ",..."
    elif choices := [part for part in parts if isinstance(part, str)]:
        metavar = f"{{{','.join([*choices, metavar] if metavar in ('N', 'X') else choices)}}}"
    return {"metavar": metavar} | ({"action": "extend", "nargs": "+"} if list in parts else {})


def _parts(annotation: object) -> Iterator[object]:
    """Every type and literal that an annotation is built from."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    yield origin or annotation
    for argument in arguments[:1] if origin is typing.Annotated else arguments:
        yield from _parts(argument)
