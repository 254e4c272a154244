"""Runs a command, and turns errors into one message each."""

import io
import logging
import os
import sys
from collections.abc import Sequence

from engine.errors import EngineError, describe

_INTERRUPTED, _PIPE_CLOSED = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    logging.basicConfig(format="engine: %(message)s")
    # Text that the terminal's encoding cannot carry must not end the program.
    for stream, errors in ((sys.stdout, "backslashreplace"), (sys.stdin, "surrogateescape")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=errors)
    try:
        # Imported here, so that Ctrl-C is handled from the first moment.
        from engine.cli.parser import parse

        arguments = parse(sys.argv[1:] if argv is None else argv)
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
        print(f"engine: error: {describe(error)}", file=sys.stderr)
        return 1
    return status
