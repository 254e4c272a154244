"""Tells a reply's calls from its text, however that is cut into pieces."""

import logging
from collections import deque
from collections.abc import Mapping, Sequence

from engine.parsers.markers import MarkerSplitter
from engine.plugin.parsers import Tool, ToolCall, ToolParser

logger = logging.getLogger(__name__)

MAX_FAILURES = 256
"""Each failed parse may have read the whole reply. After so many, the rest of it is text."""


class CallReader:
    """For one completion's answer. Whatever is not a whole call of one of the tools comes back as text."""

    def __init__(self, parser: ToolParser, tools: Mapping[str, Tool]) -> None:
        self._parser, self._tools = parser, tools
        self._splitter = MarkerSplitter([*parser.openers, parser.closer])
        self._start = "" if parser.first_openers else None
        """The answer so far, for as long as it may become one of the first openers."""
        self._unread: deque[str] = deque()
        self._held: list[str] = []
        """The pieces of what may be a call."""
        self._space: list[str] = []
        """Whitespace, which is dropped if a call follows it."""
        self._dropped_space = ""
        """Comes back if the text after the call would otherwise run into the text before."""
        self._output: list[str | ToolCall] = []
        self._follows_call = False
        self._failures = 0

    def feed(self, text: str, is_last: bool) -> list[str | ToolCall]:
        """What is new of the text and the calls, in their order."""
        if self._start is not None:
            text = self._read_start(self._start + text, is_last)
        self._unread.extend(self._splitter.split(text, is_last))
        self._read_pieces()
        if is_last:
            self._finish()
        output, self._output = self._output, []
        return output

    def _read_start(self, text: str, is_last: bool) -> str:
        """Looks for a first opener, and returns the text that is then ready to be read."""
        start, openers = text.lstrip(), self._parser.first_openers
        self._write(text[: len(text) - len(start)])
        if start.startswith(openers):
            self._held.append("")  # A call is now under way, and the opener joins it like any text.
        elif not is_last and any(opener.startswith(start) for opener in openers):
            self._start = start
            return ""
        self._start = None
        return start

    def _read_pieces(self) -> None:
        openers, closer = self._parser.openers, self._parser.closer
        while self._unread:
            piece = self._unread.popleft()
            if closer is None and self._held and piece in openers:
                self._try_held()
            if self._failures >= MAX_FAILURES:
                self._write("".join([*self._held, piece]))
                self._held.clear()
            elif self._held:
                self._held.append(piece)
                if piece == closer:
                    self._try_held()
            elif piece in openers:
                self._held.append(piece)
            else:
                self._write(piece)

    def _finish(self) -> None:
        while self._held and (self._failures >= MAX_FAILURES or not self._try_held()):
            # That opener began no call, but a later one may.
            self._write(self._held[0])
            self._unread.extend(self._held[1:])
            self._held.clear()
            self._read_pieces()
        if not self._follows_call and (space := "".join(self._space)):
            self._output.append(space)

    def _try_held(self) -> bool:
        """Gives out what is held, if it is well formed. If not, its end may only stand inside a value."""
        text = "".join(self._held)
        parts = self._parse(text)
        if not (names := {part.name for part in parts if isinstance(part, ToolCall)}):
            self._failures += 1
            return False
        self._held.clear()
        for part in parts if names <= self._tools.keys() else [text]:
            if isinstance(part, str):
                self._write(part)
            else:
                self._write_call(part)
        return True

    def _parse(self, text: str) -> Sequence[ToolCall | str]:
        try:
            return self._parser.parse(text, self._tools)
        except ValueError:
            return []
        except Exception:
            logger.exception("%s failed, so its input is passed on as text.", type(self._parser).__name__)
            return []

    def _write_call(self, call: ToolCall) -> None:
        self._output.append(call)
        if not self._follows_call:
            self._dropped_space = "".join(self._space)
        self._space.clear()
        self._follows_call = True

    def _write(self, text: str) -> None:
        if words := text.rstrip():
            spaced = "".join([*self._space, words])
            is_glued = self._follows_call and not spaced[0].isspace()
            self._output.append(self._dropped_space + spaced if is_glued else spaced)
            self._space.clear()
            self._follows_call = False
        self._space.append(text[len(words) :])
