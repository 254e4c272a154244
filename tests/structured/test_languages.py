"""Exactly which texts a constraint takes, byte by byte and without a model."""

import json
import re
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import StructuredOutputsParams
from engine.api.grammar.gbnf import is_gbnf, write_as_lark
from engine.api.grammar.matchers import make_matcher, make_tokenizer
from engine.api.grammar.params import write_grammars
from tests.support import llama_cpp

BYTES = make_tokenizer([*(bytes([byte]) for byte in range(256)), b"</s>"], [256], [256])


def compile_matcher(**constraint):
    (text,) = write_grammars(StructuredOutputsParams(**constraint))
    return make_matcher(BYTES, write_as_lark(text) if is_gbnf(text) else text)


def taken(texts, **constraint):
    original = compile_matcher(**constraint)
    assert not original.is_error(), original.get_error()

    def takes(text):
        matcher = original.deep_copy()
        return (
            matcher.try_consume_tokens(list(text.encode())) == len(text.encode()) and matcher.is_accepting()
        )

    return list(filter(takes, texts))


def _joined(parts):
    """Each is a pair, of GBNF and of the same as a regex."""
    pairs = st.tuples(parts, parts)
    return st.one_of(
        pairs.map(lambda two: (f"{two[0][0]} {two[1][0]}", two[0][1] + two[1][1])),
        pairs.map(lambda two: (f"({two[0][0]} | {two[1][0]})", f"({two[0][1]}|{two[1][1]})")),
        st.tuples(parts, st.sampled_from(["*", "+", "?", "{1,2}"])).map(
            lambda two: (f"({two[0][0]}){two[1]}", f"({two[0][1]}){two[1]}")
        ),
    )


ATOMS = [('"a"', "a"), ('"ab"', "ab"), ("[^a]", "[^a]"), (".", "(?s:.)"), ("word", "[ab]+")]
WORDS = ["[ab]+", '[ab] (word | "")']
TEXTS = ["".join(letters) for length in range(5) for letters in product("ab\n", repeat=length)]


@given(st.recursive(st.sampled_from(ATOMS), _joined, max_leaves=5), st.sampled_from(WORDS))
def test_gbnf_takes_what_its_regex_does_with_recursion_or_without(pair, word):
    gbnf, regex = pair
    expected = [text for text in TEXTS if re.fullmatch(regex, text)]
    assert taken(TEXTS, grammar=f"root ::= {gbnf}\nword ::= {word}") == expected


@pytest.mark.parametrize("ending", ["", "\nroot ::= first root?"], ids=["regular", "recursive"])
def test_gbnf_has_all_its_escapes(ending):
    grammar = r'root ::= "\u0041B\U0001F600\]#.\xe9" [\u0061-\u0063\]\-.] "' + '\t\x7f" # a "comment" [.'
    texts = [f"AB😀]#.é{letter}\t\x7f" for letter in "b]-.d"]
    grammar = grammar.replace("root", "first") + ending if ending else grammar
    assert taken(texts, grammar=grammar) == texts[:-1]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("json", '{"a": [1.5, "\\u00e9\\n"]}'),
        ("c", "int f(int a){return ( a+1 )*2;}"),
        ("arithmetic", "1+(a*2)=b \n"),
        ("chess", "1. e4 e5\n2. Nf3 O-O\n"),
        ("list", "- a b\n- c\n"),
        ("japanese", "日本 です"),
        ("english", "Hello, you."),
    ],
)
def test_the_grammars_of_llama_cpp(name, text):
    grammar = llama_cpp.source(f"grammars/{name}.gbnf").read_text(encoding="utf-8")
    assert taken([text, f"{text}\0"], grammar=grammar) == [text]


def test_a_choice_may_hold_any_character():
    every = "".join(map(chr, range(256)))
    assert taken([every, every[:-1]], choice=[every]) == [every]


A, B = (
    {"properties": {name: {"type": "object", "properties": {"x": {}}}}, "required": [name]} for name in "ab"
)


@pytest.mark.parametrize(
    "schema",
    [
        {"allOf": [{"$ref": "#/$defs/a"}, B], "$defs": {"a": A}},
        {**A, "anyOf": [B]},
        {**B, "$ref": "#/definitions/a~1b", "definitions": {"a/b": A}},
    ],
)
def test_objects_are_closed_but_for_one_that_is_described_in_parts(schema):
    def write(inner):
        return [json.dumps(dict.fromkeys(names, inner)) for names in ("ab", "ba")]

    constraint = {"json": schema, "disable_additional_properties": True}
    assert taken(write({"x": 1}), **constraint)
    assert not taken(write({"x": 1, "y": 2}), **constraint)


def test_a_schema_may_rule_out_whitespace_itself():
    schema = {"type": "array", "x-guidance": {"whitespace_flexible": False}}
    assert taken(["[1]", "[ 1]"], json=schema) == ["[1]"]


def test_an_object_may_have_thousands_of_optional_properties():
    schema = {"type": "object", "properties": {f"p{n}": {"type": "null"} for n in range(2000)}}
    assert taken(['{"p7":null}', '{"p7":1}'], json=schema) == ['{"p7":null}']
