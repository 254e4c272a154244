"""Each form with a small tokenizer, and llguidance set up as the server has it."""

import functools
from dataclasses import dataclass
from itertools import groupby

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from engine.parsers.reader import CallReader
from engine.parsers.registry import TOOL_PARSERS
from tests.support.tokenizers import byte_level_tokenizer

PARSERS = {name: parser for parser in TOOL_PARSERS for name in parser.names}


@dataclass(frozen=True)
class Form:
    parser_name: str
    markers: tuple[str, ...]
    call: str
    """A call of NAME, whose argument `text` is TEXT."""
    template: str = ""

    def write(self, name="f", text="hi"):
        return self.call.replace("NAME", name).replace("TEXT", text)


_JSON_CALL = '{"name": "NAME", "arguments": {"text": "TEXT"}}'
_MISTRAL_MARKERS = ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]")
FORMS = {
    "hermes": Form("hermes", ("<tool_call>", "</tool_call>"), f"<tool_call>\n{_JSON_CALL}\n</tool_call>"),
    "xml": Form(
        "qwen3_xml",
        ("<tool_call>", "</tool_call>", "<function=", "</function>", "<parameter=", "</parameter>"),
        "<tool_call>\n<function=NAME>\n<parameter=text>\nTEXT\n</parameter>\n</function>\n</tool_call>",
    ),
    "llama": Form(
        "llama3_json", ("<|python_tag|>",), '<|python_tag|>{"name": "NAME", "parameters": {"text": "TEXT"}}'
    ),
    "mistral-list": Form("mistral", _MISTRAL_MARKERS, f"[TOOL_CALLS][{_JSON_CALL}]"),
    "mistral-args": Form(
        "mistral", _MISTRAL_MARKERS, '[TOOL_CALLS]NAME[ARGS]{"text": "TEXT"}', "[CALL_ID][ARGS]"
    ),
    "gemma": Form(
        "gemma4",
        ("<|tool_call>", "<tool_call|>", '<|"|>'),
        '<|tool_call>call:NAME{text:<|"|>TEXT<|"|>}<tool_call|>',
    ),
}


@functools.cache
def make_tokenizer(template="", special_tokens=()):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(list(special_tokens), special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


@functools.cache
def make_parser(form_name, has_special_markers=False, template=None):
    form = FORMS[form_name]
    tokenizer = make_tokenizer(template or form.template, form.markers if has_special_markers else ())
    return PARSERS[form.parser_name](tokenizer)


def read(parser, tools, *pieces):
    """What a reader makes of these pieces, with adjacent strings joined."""
    reader = CallReader(parser, {tool.name: tool for tool in tools})
    parts = [part for at, piece in enumerate(pieces, 1) for part in reader.feed(piece, at == len(pieces))]
    assert "" not in parts
    runs = groupby(parts, key=lambda part: isinstance(part, str))
    return [part for is_text, run in runs for part in (["".join(run)] if is_text else run)]


class Vocabulary:
    """Bytes, a parser's special tokens at their ids, and some longer tokens."""

    bos_token_id = None

    def __init__(self, parser, words=()):
        self.special_ids = {token.encode(): id_ for token, id_ in parser.special_ids.items()}
        self.special_token_ids, self.eos_token_id = [*self.special_ids.values()], self.special_ids[b"</s>"]
        self.first_byte = max(self.special_token_ids) + 1
        by_id = {id_: token for token, id_ in self.special_ids.items()}
        self.tokens = [by_id.get(id_, b"") for id_ in range(self.first_byte)]
        self.tokens += [*(bytes([byte]) for byte in range(255)), *(word.encode() for word in words)]
        self.guided = LLTokenizer(TokenizerWrapper(self))

    def __call__(self, text):
        rest, ids = text.encode() if isinstance(text, str) else text, []
        while rest:
            token = next((token for token in self.special_ids if rest.startswith(token)), rest[:1])
            ids.append(self.special_ids.get(token, self.first_byte + token[0]))
            rest = rest[len(token) :]
        return ids


@functools.cache
def make_vocabulary(parser, words=()):
    return Vocabulary(parser, words)


def make_matcher(guided_tokenizer, grammar):
    nested = f'%llguidance {{"no_forcing": true}}\nstart: other | %lark {{\n{grammar}\n}}\nother: "\\u0001"'
    matcher = LLMatcher(guided_tokenizer, nested, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def allows(parser, tools, text, is_parallel=True):
    vocabulary = make_vocabulary(parser)
    matcher = make_matcher(vocabulary.guided, parser.write_grammar(tools, is_parallel))
    return matcher.consume_tokens(vocabulary(text)) and matcher.is_accepting()
