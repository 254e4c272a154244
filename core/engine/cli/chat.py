"""`engine chat`: a conversation in the terminal."""

from __future__ import annotations

import argparse
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from engine.api.sampling_params import with_defaults
from engine.cli import flags
from engine.cli.printing import print_stream
from engine.errors import RequestError

if TYPE_CHECKING:
    from engine.plugin.host import PluginHost

_GREETING = "Ctrl-C stops an answer, /reset starts over, and /exit or Ctrl-D leaves."


def configure(parser: argparse.ArgumentParser, host: PluginHost) -> None:
    parser.add_argument("--system-prompt", metavar="TEXT", help="The conversation's system message.")
    flags.add_sampling_flags(parser, max_tokens=None, leave_out=flags.NOT_PLAIN_TEXT)
    flags.add_engine_flags(parser, host)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    options, sampling = flags.engine_options(arguments), flags.sampling_values(arguments)
    opening = [{"role": "system", "content": arguments.system_prompt}] if arguments.system_prompt else []

    from engine.api.llm import LLM

    with LLM(**options, plugins=arguments.plugins) as llm:
        params = with_defaults(llm.get_default_sampling_params(), sampling, max_tokens=None)
        # A model that cannot chat says so before the user has typed anything.
        llm.stream(llm.render_chat([*opening, {"role": "user", "content": "Hi"}]), params)
        if sys.stdin.isatty():
            print(_GREETING, file=sys.stderr)
            with suppress(ImportError):
                import readline  # noqa: F401  (importing it gives input() line editing)

        history = opening
        while (line := _read_line()) != "/exit":
            if line == "/reset":
                history = opening
            elif line == "/help":
                print(_GREETING, file=sys.stderr)
            elif line:
                asked = [*history, {"role": "user", "content": line}]
                pieces: list[str] = []
                try:
                    print_stream(llm.stream(llm.render_chat(asked), params), pieces)
                except RequestError as error:
                    print(f"engine: {error} /reset starts over.", file=sys.stderr)
                    continue
                except KeyboardInterrupt:
                    print()
                history = [*asked, {"role": "assistant", "content": "".join(pieces)}]
    return 0


def _read_line() -> str:
    try:
        return input("> " if sys.stdin.isatty() else "").strip()
    except EOFError:
        return "/exit"
