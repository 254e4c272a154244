"""What a completion's outputs show of its text: all of it, or its reasoning and its answer apart."""

from collections.abc import Sequence

from engine.api.text.reasoning import ReasoningSplitter
from engine.api.text.text_stream import TextStream


class Transcript:
    __slots__ = (
        "_answer",
        "_num_read",
        "_num_tokens",
        "_reasoning",
        "_splitter",
        "awaits_answer",
        "num_reasoning_tokens",
        "stream",
    )

    def __init__(self, stream: TextStream, splitter: ReasoningSplitter | None, is_guided: bool) -> None:
        self.stream, self._splitter = stream, splitter
        if splitter:
            stream.pause_stops()
        self.awaits_answer = is_guided and splitter is not None
        """Under a grammar, the answer is exactly what that has let through, from `begin_answer` on."""
        self._reasoning = self._answer = ""
        self.num_reasoning_tokens = self._num_tokens = self._num_read = 0

    @property
    def may_be_thinking(self) -> bool:
        """Then tokens are to be read one by one, so that their count does not depend on who asks when."""
        return self._splitter is not None and self._splitter.part != "answer"

    def extend(self, token_ids: Sequence[int]) -> None:
        self.stream.extend(token_ids)
        self._num_tokens += len(token_ids)

    def read(self, is_last: bool = False) -> None:
        end = len(self.stream.text) if is_last else self.stream.num_showable()
        text, self._num_read = self.stream.text[self._num_read : end], max(end, self._num_read)
        if splitter := self._splitter:
            was_thinking = self.may_be_thinking
            reasoning, text = splitter.feed(text, is_last)
            self._reasoning += reasoning
            if was_thinking and splitter.has_thought:
                self.num_reasoning_tokens = self._num_tokens
        if self.awaits_answer:
            return
        if text and splitter and self.stream.are_stops_paused and not is_last:
            self._resume_stops(text + splitter.feed("", is_last=True)[1])
        else:
            self._answer += text

    def begin_answer(self) -> None:
        self.read(is_last=True)
        self._splitter, self.awaits_answer = None, False
        if self.stream.are_stops_paused:
            self._resume_stops("")

    def take(self, is_last: bool, is_delta: bool) -> tuple[str, str]:
        """The reasoning and the answer: so far, or since the last delta."""
        self.read(is_last)
        parts = self._reasoning, self._answer
        if is_delta:
            self._reasoning = self._answer = ""
        return parts

    def _resume_stops(self, answer: str) -> None:
        """Stop strings count only in the answer, so what there is of that goes back to be searched."""
        self.stream.resume_stops(self._num_read, answer)
        self._num_read = 0
