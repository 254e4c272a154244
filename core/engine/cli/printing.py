"""Prints an answer as it is generated."""

from collections.abc import Generator
from contextlib import closing

from engine.api.outputs import RequestOutput
from engine.errors import EngineError


def print_stream(deltas: Generator[RequestOutput, None, None], pieces: list[str] | None = None) -> None:
    """`pieces` collects the text, so that a caller keeps what came before an interruption."""
    with closing(deltas):
        for delta in deltas:
            (completion,) = delta.outputs
            print(completion.text, end="\n" if delta.finished else "", flush=True)
            if pieces is not None:
                pieces.append(completion.text)
            if completion.finish_reason == "error":
                raise EngineError(completion.stop_reason)
