"""Parses the command line."""

import argparse
from collections.abc import Sequence
from typing import NoReturn

import engine
from engine.api.option_flags import with_dashes
from engine.cli import bench, bench_serve, chat, generate, reports, serve
from engine.errors import suggest
from engine.loading.core_plugin import create_host
from engine.plugin.host import PluginHost

_COMMANDS = {
    "generate": ("Complete a prompt, or a file of them", generate.configure),
    "chat": ("Talk with a model", chat.configure),
    "serve": ("Serve a model through OpenAI's and Anthropic's HTTP APIs", serve.configure),
    "plan": (
        "Show what would run and where memory would go, without loading weights",
        reports.configure_plan,
    ),
    "plugins": ("List the plugins", reports.configure_plugins),
    "matrix": ("Show which formats, features, devices and dtypes work together", reports.configure_matrix),
    "bench": ("Measure speed, with random weights", bench.configure),
    "bench serve": ("Measure the throughput and latency of any OpenAI server", bench_serve.configure),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Without the usage, which would fill the screen."""
        self.exit(2, f"engine: error: {message}. See `{self.prog} --help`.\n")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    words = [with_dashes(word) for word in argv]
    if (pair := " ".join(words[:2])) in _COMMANDS:
        words[:2] = [pair]
    plugin_flag = _Parser(prog="engine", add_help=False, allow_abbrev=False)
    plugin_flag.add_argument(
        "--plugins",
        action="extend",
        type=lambda names: names.split(","),
        default=[],
        metavar="NAMES",
        help="Import paths of more plugins, or no:NAME to leave one out; separated by commas.",
    )
    parser = _Parser(prog="engine", description=engine.__doc__)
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
        flags = [
            flag
            for action in chosen._actions
            if action.help != argparse.SUPPRESS
            for flag in action.option_strings
        ]
        hint = (
            suggest(word, flags, closeness=0.8)
            or f" `{chosen.prog} --help` lists those of the engine and its plugins."
        )
        chosen.exit(2, f"engine: error: Unknown argument {word!r}.{hint}\n")
    return arguments
