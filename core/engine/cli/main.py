"""Parses the command line, and turns errors into one message each."""

import argparse
import io
import logging
import os
import re
import sys
from collections.abc import Sequence

import engine
from engine.cli import bench, chat, generate, reports
from engine.errors import EngineError, suggest
from engine.loading.core_plugin import create_host
from engine.plugin.host import PluginHost

_COMMANDS = {
    "generate": ("Complete a prompt, or a file of them", generate.configure),
    "chat": ("Talk with a model", chat.configure),
    "plan": (
        "Show what would run and where memory would go, without loading weights",
        reports.configure_plan,
    ),
    "plugins": ("List the plugins", reports.configure_plugins),
    "matrix": ("Show which formats, features, devices and dtypes work together", reports.configure_matrix),
    "bench": ("Measure speed, with random weights", bench.configure),
}
_INTERRUPTED, _PIPE_CLOSED = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    words = [_with_dashes(word) for word in (sys.argv[1:] if argv is None else argv)]
    logging.basicConfig(format="engine: %(message)s")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments = _parse(words)
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:
        # Python flushes stdout again as it exits, which would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except (EngineError, OSError) as error:
        print(f"engine: error: {error}", file=sys.stderr)
        return 1
    return status


def _with_dashes(word: str) -> str:
    return re.sub(r"^--[\w-]+(?==|$)", lambda flag: flag[0].replace("_", "-"), word)


def _parse(words: list[str]) -> argparse.Namespace:
    plugin_flag = argparse.ArgumentParser(prog="engine", add_help=False, allow_abbrev=False)
    plugin_flag.add_argument(
        "--plugins",
        action="extend",
        type=lambda names: names.split(","),
        default=[],
        metavar="NAMES",
        help="Import paths of more plugins, or no:NAME to leave one out; separated by commas.",
    )
    parser = argparse.ArgumentParser(prog="engine", description=engine.__doc__)
    parser.add_argument("--version", action="version", version=f"engine {engine.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    chosen = parser
    for name, (summary, configure) in _COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=f"{summary}.", parents=[plugin_flag], allow_abbrev=False
        )
        # Plugins add flags, so they are loaded before the rest is parsed.
        if words[:1] == [name]:
            host: PluginHost = create_host(plugin_flag.parse_known_args(words)[0].plugins)
            configure(chosen := command, host)
            command.set_defaults(host=host)

    arguments, unknown = parser.parse_known_args(words or ["--help"])
    if unknown:
        word = next((word for word in unknown if word.startswith("-")), unknown[0]).partition("=")[0]
        flags = [flag for action in chosen._actions for flag in action.option_strings]
        hint = suggest(word, flags) or f" See `{chosen.prog} --help`."
        chosen.exit(2, f"engine: error: Unknown argument {word!r}.{hint}\n")
    return arguments
