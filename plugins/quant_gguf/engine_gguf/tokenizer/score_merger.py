"""SentencePiece's merging, in Python, for the vocabularies whose scores ranks cannot stand for."""

from dataclasses import dataclass
from heapq import heappop, heappush

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
# Starts a piece that needs no space in front. The backend's normalizer takes it off again.
FINISHED = "\uffff"


@dataclass(frozen=True)
class ScoreMerger:
    scores: dict[str, float]
    adds_space: bool

    def split(self, text: str) -> list[str]:
        """Words for the backend, each a token or a character without one."""
        text = (" " + text if self.adds_space else text).replace(" ", SPACE)
        size = len(text)
        # For the piece that starts at each position: its end (0 once absorbed), and its forerunner's start.
        ends = list(range(1, size + 1))
        before = list(range(-1, size))
        offers: list[tuple[float, int, int]] = []

        def offer(start: int, end: int) -> None:
            if (score := self.scores.get(text[start:end])) is not None:
                heappush(offers, (-score, start, end))

        for start in range(size - 1):
            offer(start, start + 2)
        while offers:
            _, start, end = heappop(offers)
            middle = ends[start]
            if not 0 < middle < end or ends[middle] != end:
                continue
            ends[start], ends[middle], before[end] = end, 0, start
            if start:
                offer(before[start], end)
            if end < size:
                offer(start, ends[end])
        return [FINISHED + text[start:end] for start, end in enumerate(ends) if end]
