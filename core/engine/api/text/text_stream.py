"""An output's text as its tokens arrive, and the search for stop strings in it."""

from collections.abc import Collection, Sequence

from engine.api.text.codec import REPLACEMENT, Codec


class TextStream:
    """However the tokens are grouped, the pieces that this shows add up to the decoding of them all."""

    __slots__ = (
        "_codec",
        "_keeps_stop",
        "_kept_ids",
        "_num_searched",
        "_num_settled",
        "_paused_stops",
        "_skip_special",
        "_stops",
        "_unsettled",
        "text",
    )

    def __init__(
        self,
        codec: Codec,
        skip_special: bool,
        stops: Sequence[str] = (),
        keeps_stop: bool = False,
        kept_ids: Collection[int] = (),
    ) -> None:
        self._codec, self._skip_special, self._kept_ids = codec, skip_special, kept_ids
        self._stops, self._keeps_stop = stops, keeps_stop
        self._paused_stops: Sequence[str] = ()
        self.text = ""
        # Text past this point comes from the unsettled tokens, and more tokens may still change it.
        self._num_settled = 0
        self._unsettled: list[int] = []
        self._num_searched = 0

    @property
    def are_stops_paused(self) -> bool:
        return bool(self._paused_stops)

    def pause_stops(self) -> None:
        self._stops, self._paused_stops = (), self._stops

    def resume_stops(self, num_dropped: int, beginning: str) -> None:
        """With the text begun anew, so that they are not found in what came before."""
        self._stops, self._paused_stops, self._num_searched = self._paused_stops, (), 0
        if num_dropped > self._num_settled:
            self._unsettled.clear()
        self._num_settled = len(beginning) + max(self._num_settled - num_dropped, 0)
        self.text = beginning + self.text[num_dropped:]

    def extend(self, token_ids: Sequence[int]) -> None:
        self._num_searched = self._num_settled
        if not (visible := self._codec.visible(token_ids, self._skip_special, self._kept_ids)):
            return
        self._unsettled += visible
        tail = self._codec.decode(self._unsettled)
        self.text = self.text[: self._num_settled] + tail
        if not tail.endswith(REPLACEMENT) and not self._codec.is_byte(visible[-1]):
            self._num_settled = len(self.text)
            self._unsettled.clear()

    def cut_at_stop(self) -> str | None:
        """If the last tokens completed a stop string, end the text at the first one to be completed."""
        matches = []
        for stop in self._stops:
            if (start := self.text.find(stop, max(0, self._num_searched - len(stop) + 1))) >= 0:
                matches.append((start + len(stop), start, stop))
        if not matches:
            return None
        end, start, stop = min(matches)
        self.text = self.text[: end if self._keeps_stop else start]
        return stop

    def num_showable(self) -> int:
        """How much of the text is sure to stay: it is settled, and cannot be the start of a stop string."""
        end = self._num_settled
        if self._keeps_stop or not self._stops:
            return end
        return min(self._false_start(stop, end) for stop in self._stops)

    def _false_start(self, stop: str, end: int) -> int:
        start = max(0, end - len(stop) + 1)
        while (start := self.text.find(stop[0], start, end)) >= 0:
            if stop.startswith(self.text[start:end]):
                return start
            start += 1
        return end
