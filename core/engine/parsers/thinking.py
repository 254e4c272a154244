"""The markers of each family's thinking, in the order in which templates are searched for them."""

from engine.plugin.parsers import ReasoningParser

REASONING_PARSERS = (
    # Only on a line of its own, for these models also mention the tag as they think.
    ReasoningParser("qwen3", "<think>", "</think>", call_opener="\n<tool_call>"),
    ReasoningParser("deepseek_r1", "<think>", "</think>"),
    ReasoningParser("gemma4", "<|channel>thought", "<channel|>", call_opener="<|tool_call>"),
    ReasoningParser("mistral", "[THINK]", "[/THINK]"),
)
