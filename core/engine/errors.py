"""Every error that the engine raises on purpose. Each message names the cause and the fix."""

import difflib
from collections.abc import Iterable, Sequence


class EngineError(Exception):
    """The base of all the engine's errors."""


class OptionError(EngineError, ValueError):
    """An engine option is unknown or has a bad value."""


class RequestError(EngineError, ValueError):
    """A prompt or its parameters cannot be served. Other requests are unaffected."""


class CheckpointError(EngineError, ValueError):
    """A model's files are missing, damaged or not what its config describes."""


class UnsupportedError(EngineError, ValueError):
    """A model, or a combination of features, is refused before any weight is read."""


class InsufficientMemoryError(EngineError):
    """The model and its cache do not fit."""


class PluginError(EngineError):
    """A plugin is broken, missing or in conflict with another."""


class WorkerError(EngineError):
    """A step failed, or the worker is gone for good."""


def suggest(name: str, known: Iterable[str], closeness: float = 0.75) -> str:
    """A sentence offering the known name nearest to a misspelled one, or nothing."""
    nearest = difflib.get_close_matches(name.lower(), list(known), n=1, cutoff=closeness)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def abridge(names: Sequence[str], limit: int = 5) -> str:
    """The first few names, and how many more there are."""
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def describe(error: BaseException) -> str:
    """The message with its notes, where a worker's traceback travels."""
    return "\n".join([str(error), *getattr(error, "__notes__", ())])


def first_line(error: BaseException) -> str:
    """A library's error, cut down to fit inside one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
