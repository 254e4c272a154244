"""How each family thinks and calls, with its markers as special or as plain as in its own tokenizer."""

from dataclasses import dataclass

from tokenizers import AddedToken

from tests.support import llama_cpp
from tests.support.tokenizers import byte_level_tokenizer

# It knows nothing of system messages after the first, as many do not.
OWN_TEMPLATE = (
    "{% if tools %}tools: {{ tools | tojson }}"
    'call them as <tool_call>{"name": ..., "arguments": ...}</tool_call>\n{% endif %}'
    "{% for message in messages %}"
    "{% if message.role == 'system' and not loop.first %}{{ raise_exception('a late system') }}{% endif %}"
    "{{ message.role }}:"
    "{% if message.reasoning_content %}<think>\n{{ message.reasoning_content }}</think>\n\n{% endif %}"
    "{{ message.content }}"
    "{% for call in message.tool_calls %}"
    "{{ '\n' }}<tool_call>\n{{ call.function | tojson }}\n</tool_call>"
    "{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
CITIES = "Zürich", 'a "b"\n<c>'
CALLS = [("weather", {"city": city, "days": days}) for days, city in enumerate(CITIES, start=1)]
_QUOTED = '"Zürich"', r'"a \"b\"\n<c>"'


@dataclass(frozen=True)
class Family:
    template: str | None
    """Among llama.cpp's copies."""
    calls: str
    """Of `weather`, for each of the `CITIES`, with `days` 1 and 2."""
    thinking: str = ""
    """The thought "hm", after whatever the prompt has of it."""
    special: tuple[str, ...] = ()
    added: tuple[str, ...] = ()

    def make_tokenizer(self, base=None):
        tokenizer = base or byte_level_tokenizer()
        tokenizer.add_tokens([AddedToken(each, normalized=False) for each in self.added])
        tokenizer.add_tokens([AddedToken(each, special=True) for each in self.special], special_tokens=True)
        path = self.template and llama_cpp.source(f"models/templates/{self.template}.jinja")
        tokenizer.chat_template = path.read_text() if path else OWN_TEMPLATE
        return tokenizer


def _each(form, separator="", cities=_QUOTED):
    return separator.join(form % (city, days) for days, city in enumerate(cities, start=1))


_ARGUMENTS = '{"city": %s, "days": %d}'
_HERMES = _each(f'<tool_call>\n{{"name": "weather", "arguments": {_ARGUMENTS}}}\n</tool_call>', "\n")
_QWEN_TOKENS = "<think>", "</think>", "<tool_call>", "</tool_call>"
_XML = (
    "<tool_call>\n<function=weather>\n<parameter=city>\n%s\n</parameter>\n"
    "<parameter=days>\n%d\n</parameter>\n</function>\n</tool_call>"
)
FAMILIES = {
    "own": Family(None, _HERMES, "<think>\nhm\n</think>\n\n", added=_QWEN_TOKENS),
    "qwen2.5": Family("Qwen-Qwen2.5-7B-Instruct", _HERMES, added=_QWEN_TOKENS[2:]),
    "qwen3": Family("Qwen-Qwen3-0.6B", _HERMES, "<think>\nhm\n</think>\n\n", added=_QWEN_TOKENS),
    "qwen3.5": Family("Qwen3.5-4B", _each(_XML, "\n", CITIES), "hm\n</think>\n\n", added=_QWEN_TOKENS),
    "llama3.1": Family(
        "meta-llama-Llama-3.1-8B-Instruct",
        "<|python_tag|>" + _each(f'{{"name": "weather", "parameters": {_ARGUMENTS}}}', "; "),
        special=("<|python_tag|>",),
    ),
    "mistral-nemo": Family(
        "mistralai-Mistral-Nemo-Instruct-2407",
        "[TOOL_CALLS][" + _each(f'{{"name": "weather", "arguments": {_ARGUMENTS}}}', ", ") + "]",
        special=("[TOOL_CALLS]",),
    ),
    "devstral": Family(
        "unsloth-mistral-Devstral-Small-2507",
        _each(f"[TOOL_CALLS]weather[ARGS]{_ARGUMENTS}"),
        special=("[TOOL_CALLS]", "[ARGS]"),
    ),
    "gemma4": Family(
        "google-gemma-4-31B-it",
        _each('<|tool_call>call:weather{city:<|"|>%s<|"|>,days:%d}<tool_call|>', cities=CITIES),
        "<|channel>thought\nhm\n<channel|>",
        special=("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
    ),
    # Its template has no tools and no system, and wants the roles to alternate.
    "gemma2": Family("google-gemma-2-2b-it", _HERMES),
}
