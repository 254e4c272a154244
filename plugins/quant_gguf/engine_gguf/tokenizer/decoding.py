"""Decoder steps that single out certain tokens."""

from tokenizers import Regex, decoders


def literal(text: str) -> str:
    """An Oniguruma pattern that matches just this text."""
    return "".join(rf"\x{{{ord(character):x}}}" for character in text)


def respelling(token: str, spelling: str) -> decoders.Decoder:
    return decoders.Replace(Regex(rf"\A{literal(token)}\z"), spelling)


def dropping(tokens: list[str]) -> list[decoders.Decoder]:
    if not tokens:
        return []
    # A look at the first two characters spares nearly every token the long list of alternatives.
    starts = "|".join(map(literal, sorted({token[:2] for token in tokens})))
    return [decoders.Replace(Regex(rf"\A(?={starts})(?:{'|'.join(map(literal, tokens))})\z"), "")]
