"""Takes other people's regular expressions apart, as far as is needed."""

import re

_TOKEN = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*\]|\{[\d,]+\}|.", re.DOTALL)
_LITERAL = re.compile(r"\\[\Wn]|[^\\.^$*+?()|\[]")
_REPEATS = ("*", "+", "?", "{")


def split_alternatives(pattern: str) -> list[list[str]]:
    """The tokens of each outermost alternative. An escape, a class or a count is one token."""
    alternatives: list[list[str]] = [[]]
    depth = 0
    for token in _TOKEN.findall(pattern):
        depth += (token == "(") - (token == ")")
        if token == "|" and not depth:
            alternatives.append([])
        else:
            alternatives[-1].append(token)
    return alternatives


def match_whole(pattern: str) -> str | None:
    """One without anchors for all of a text in which this is found. None if an anchor stands inside it."""
    alternatives = []
    for tokens in split_alternatives(pattern):
        tokens = tokens[1:] if tokens[:1] == ["^"] else ["(?s:.*)", *tokens]
        tokens = tokens[:-1] if tokens[-1:] == ["$"] else [*tokens, "(?s:.*)"]
        if {"^", "$", r"\A", r"\z"} & set(tokens):
            return None
        alternatives.append("".join(tokens))
    return f"(?:{'|'.join(alternatives)})"


def largest_count(pattern: str) -> int:
    counts = (token for token in _TOKEN.findall(pattern) if token.startswith("{"))
    return max((int(number) for count in counts for number in re.findall(r"\d{1,10}", count)), default=0)


def literal_start(tokens: list[str]) -> str:
    """The text that every match begins with, after any whitespace."""
    tokens = tokens[2:] if tokens[:2] == [r"\s", "*"] else tokens
    end = next((at for at, token in enumerate(tokens) if not _LITERAL.fullmatch(token)), len(tokens))
    is_repeated = 0 < end < len(tokens) and tokens[end].startswith(_REPEATS)
    return _unescape(tokens[: end - is_repeated]).lstrip()


def literal_end(tokens: list[str]) -> str:
    """The text that every match ends with, before any whitespace."""
    tokens = tokens[:-2] if tokens[-2:] == [r"\s", "*"] else tokens
    start = max((at + 1 for at, token in enumerate(tokens) if not _LITERAL.fullmatch(token)), default=0)
    return _unescape(tokens[start:]).rstrip()


def _unescape(tokens: list[str]) -> str:
    return "".join("\n" if token == r"\n" else token[-1] for token in tokens)
