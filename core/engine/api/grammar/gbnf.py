"""llama.cpp's grammars as Lark, by way of llguidance's converter and round what that gets wrong."""

import re

from llguidance.gbnf_to_lark import (
    AlternativeNode,
    ASTNode,
    GrammarParser,
    LiteralNode,
    RepetitionNode,
    SequenceNode,
    resolve,
)

_RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)
_TOKEN = re.compile(r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^]\\])*]|#[^\n]*|\.', re.DOTALL)
_CHARACTER = re.compile(r"\\(x[\da-fA-F]{2}|u[\da-fA-F]{4}|U[\da-fA-F]{8})|\\([][-])|\\.|([\0-\x1f\x7f])")
_ANY_CHARACTER = "[\\x00-\U0010ffff]"


def is_gbnf(text: str) -> bool:
    return _RULE.search(text) is not None


def write_as_lark(gbnf: str) -> str:
    """Each of llguidance's lexemes takes all that it can, and may leave the next one nothing. GBNF has none.

    So the grammar is one lexeme, or if it is recursive, each character is. That is slower, but as exact.
    """
    rules = GrammarParser().parse(_TOKEN.sub(_respell_token, gbnf))
    resolve(rules)
    is_regular = rules["start"].alternatives.is_terminal()
    for rule in rules.values():
        rule.alternatives = _mend(rule.alternatives, splits_literals=not is_regular)
        rule.name = rule.name if is_regular else rule.name.lower()
    if not is_regular:
        return "\n".join(map(str, rules.values()))
    rules["start"].name = "START"
    return "\n".join(["start: START", *map(str, rules.values())])


def _mend(node: ASTNode, splits_literals: bool) -> ASTNode:
    if isinstance(node, LiteralNode) and splits_literals:
        return SequenceNode([LiteralNode(each) for each in re.findall(r"\\x..|\\.|.", node.value)])
    if isinstance(node, RepetitionNode):
        # In brackets, or `(x+)?` would be written as `x+?`.
        node.node = SequenceNode([_mend(node.node, splits_literals)])
    elif isinstance(node, SequenceNode):
        node.nodes = [_mend(each, splits_literals) for each in node.nodes]
    elif isinstance(node, AlternativeNode):
        node.alternatives = [_mend(each, splits_literals) for each in node.alternatives]
    return node


def _respell_token(match: re.Match[str]) -> str:
    if (token := match[0]) == ".":
        return _ANY_CHARACTER
    return "" if token.startswith("#") else _CHARACTER.sub(_respell_character, token)


def _respell_character(match: re.Match[str]) -> str:
    escape, plain = match[1], match[2] or match[3]
    if not (escape or plain):
        return match[0]
    code = int(escape[1:], 16) if escape else ord(plain)
    if 0xD800 <= code < 0xE000 or code > 0x10FFFF:
        raise ValueError(f"{match[0]} is not a character")
    return f"\\x{code:02x}" if code < 0x80 else chr(code)
