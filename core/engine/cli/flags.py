"""The flags that commands share, and their values."""

from __future__ import annotations

import argparse
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from engine.api.option_flags import add_engine_options, add_fields
from engine.api.sampling_params import SamplingParams, with_defaults
from engine.bench.shapes import SHAPES
from engine.errors import OptionError
from engine.plugin import CoreOptions

if TYPE_CHECKING:
    from pydantic import BaseModel

    from engine.plugin.host import PluginHost

NOT_PLAIN_TEXT = frozenset({"n", "logprobs", "prompt_logprobs", "logprob_token_ids", "detokenize"})
"""Sampling parameters whose results one stream of text cannot show."""
_OPTION, _SAMPLING = "option:", "sampling:"


def add_engine_flags(parser: argparse.ArgumentParser, host: PluginHost, takes_shapes: bool = False) -> None:
    model_help = str(CoreOptions.model_fields["model"].description)
    if takes_shapes:
        model_help += f" Or one of these shapes, with random weights: {', '.join(SHAPES)}."
    parser.add_argument("model", nargs="?", help=model_help)
    parser.set_defaults(model_help=model_help)
    add_engine_options(parser, host, _OPTION)


def add_option_flags(parser: argparse.ArgumentParser, title: str, declaration: type[BaseModel]) -> None:
    add_fields(parser.add_argument_group(title), declaration, _OPTION)


def add_sampling_flags(
    parser: argparse.ArgumentParser, max_tokens: int | None, leave_out: Collection[str] = ()
) -> None:
    group = parser.add_argument_group(
        "sampling",
        "The defaults are those of the model's generation_config.json. Where that sets no length, "
        f"--max-tokens is {max_tokens or 'none'}; none means up to the context's end.",
    )
    # The engine's --seed seeds every request.
    add_fields(group, SamplingParams, _SAMPLING, {"seed", "output_kind", *leave_out}, shows_defaults=False)


def given_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return _given(arguments, _OPTION)


def engine_options(
    arguments: argparse.Namespace, defaults: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    given = given_options(arguments)
    options = {**(defaults or {}), **given} | ({} if arguments.model is None else {"model": arguments.model})
    if "model" not in options:
        raise OptionError(f"Name the model, right after the command. {arguments.model_help}")
    if arguments.model is not None and "model" in given:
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
