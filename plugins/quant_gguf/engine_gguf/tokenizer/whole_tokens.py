"""Finds control and user-defined tokens in text as llama.cpp does, where the backend would do otherwise.

llama.cpp takes the longest tokens first, wherever they are, and strips only ASCII whitespace after one.
The backend takes the leftmost, and strips all whitespace.
"""

import re
from bisect import bisect_right
from collections.abc import Collection, Iterator

_ASCII_SPACES = re.compile(rb"\s*")
_OTHER_SPACE = r"[^\S\x00-\x7f]"
_TAKEN = b"\xff"


class WholeTokens:
    def __init__(self, tokens: Collection[str], stripping: Collection[str]) -> None:
        self._longest_first = sorted((token.encode() for token in tokens), key=len, reverse=True)
        self._stripping = {token.encode() for token in stripping}
        signs = list(map(re.escape, _overlapped(tokens)))
        if stripping:
            signs += [_OTHER_SPACE, *(re.escape(token) for token in tokens if token[0].isspace())]
        self._signs = re.compile("|".join(signs)) if signs else None

    def may_mislead_backend(self, text: str) -> bool:
        return self._signs is not None and self._signs.search(text) is not None

    def split(self, text: str) -> Iterator[tuple[str, bool]]:
        """The text's parts in order, and whether each is a whole token."""
        rest = bytearray(text.encode())
        found = []
        for token in self._longest_first:
            end = 0
            while (start := rest.find(token, end)) >= 0:
                end = start + len(token)
                if token in self._stripping and (spaces := _ASCII_SPACES.match(rest, end)):
                    end = spaces.end()
                rest[start:end] = _TAKEN * (end - start)
                found.append((start, end, token))
        position = 0
        for start, end, token in sorted(found):
            if position < start:
                yield rest[position:start].decode(), False
            yield token.decode(), True
            position = end
        if position < len(rest):
            yield rest[position:].decode(), False


def _overlapped(tokens: Collection[str]) -> Iterator[str]:
    """The tokens whose end can be the start of another."""
    everything = sorted(tokens)
    # Among runs of one character, such as Gemma's spaces, the longest is also the leftmost.
    mixed = [token for token in everything if token.strip(token[0])]
    initials = {token[0] for token in tokens}
    for token in tokens:
        rivals = mixed if not token.strip(token[0]) else everything
        endings = (token[cut:] for cut in range(1, len(token)) if token[cut] in initials)
        if any(_starts_any(ending, rivals) for ending in endings):
            yield token


def _starts_any(start: str, ordered: list[str]) -> bool:
    after = bisect_right(ordered, start)
    return after < len(ordered) and ordered[after].startswith(start)
