"""Small pieces of llguidance's Lark."""

import json


def quote(text: str) -> str:
    """Exactly this text in ordinary tokens, even if it spells a special one."""
    return json.dumps(text)


def find_fault(rules: str) -> str:
    """Why llguidance refuses this grammar, or nothing."""
    from llguidance import LLMatcher

    is_refused, messages = LLMatcher.validate_grammar_with_warnings(LLMatcher.grammar_from_lark(rules))
    return messages[0] if is_refused else ""
