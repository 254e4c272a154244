"""Finds markers in a stream, however that is cut."""

import re
from collections.abc import Iterable
from functools import cache


class MarkerSplitter:
    """Cuts a stream so that each marker is a piece of its own."""

    def __init__(self, markers: Iterable[str | None], begun: str = "") -> None:
        self._beginnings, self._whole, self._whole_or_begun = _compile(frozenset(filter(None, markers)))
        self._unsettled = begun

    def split(self, text: str, is_last: bool) -> list[str]:
        pattern = self._whole if is_last else self._whole_or_begun
        pieces = [piece for piece in pattern.split(self._unsettled + text) if piece]
        self._unsettled = pieces.pop() if not is_last and pieces and pieces[-1] in self._beginnings else ""
        return pieces


@cache
def _compile(markers: frozenset[str]) -> tuple[set[str], re.Pattern[str], re.Pattern[str]]:
    beginnings = {marker[:end] for marker in markers for end in range(1, len(marker))}
    begun = [rf"{re.escape(beginning)}\Z" for beginning in sorted(beginnings)]
    whole = [re.escape(marker) for marker in sorted(markers, key=len, reverse=True)]
    return beginnings, _any_of(whole), _any_of(begun + whole)


def _any_of(patterns: list[str]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(patterns) or '(?!)'})")
