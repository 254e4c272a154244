"""Whatever a grammar lets a model write must be read as calls that fit their schemas."""

import json
import random
import re

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.errors import RequestError
from engine.plugin.parsers import Tool, ToolCall
from tests.parsers.forms import FORMS, allows, make_matcher, make_parser, make_vocabulary, read


def closed(required=None, **properties):
    required = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": required}


NULL, STRING, INTEGER = ({"type": name} for name in ("null", "string", "integer"))
NODE = closed(["id"], id=INTEGER, next={"anyOf": [{"$ref": "#/$defs/node"}, NULL]})
SCHEMAS = {
    "none": {},
    "free": {"type": "object"},
    "optional": closed(["b"], a=STRING, b={"type": "boolean"}, ab={"type": "number"}, never=False),
    'odd "é" \\name': closed(
        **{'a "b"\\': {"enum": ['"', "é\n", "</s>", "1", "\x7f"]}, "c:d": {"const": ""}}
    ),
    "constants": closed(a={"enum": [1, 12, 1.5, None, True, "x", [1, "y"], {"k": [None]}]}),
    "unions": closed(
        a={"type": ["string", "null"]},
        b={"anyOf": [STRING, {"type": "integer", "minimum": 100}, {"type": "array", "items": INTEGER}]},
        c={},
    ),
    "numbers": closed(
        a={"type": "integer", "minimum": -3, "exclusiveMaximum": 20, "multipleOf": 3},
        b={"type": "number", "minimum": 0.5, "maximum": 1},
    ),
    "strings": closed(
        a={"type": "string", "minLength": 2, "maxLength": 4},
        b={"type": "string", "pattern": r"^\d{2}/$|^x"},
        c={"type": "array", "items": {"type": "string", "pattern": "^[ab]+$", "maxLength": 3}},
        d={"type": "string", "format": "uuid"},
        e={"type": "string", "minLength": 1, "maxLength": 100},
    ),
    "arrays": closed(
        a={"type": "array", "items": INTEGER, "minItems": 2, "maxItems": 3},
        b={"type": "array", "prefixItems": [STRING, NULL], "items": False, "minItems": 1},
        c={"type": "array", "maxItems": 0},
    ),
    "maps": closed(["a", "z"], a=NULL, b=closed([], c=NULL) | {"additionalProperties": INTEGER})
    | {"additionalProperties": {"type": "boolean"}},
    "recursive": {"$ref": "#/$defs/node", "$defs": {"node": NODE}},
}
WALKS = 3
# llguidance's own JSON cannot be kept from numbers that are infinite as floats, and so malformed.
HUGE_EXPONENT = re.compile(r"\d[eE]\+?\d{3}")
ENDINGS = ('"', "}", "]", ":", ">", '<|"|>', "\n</parameter>", "</parameter>", "</function>", "\n")
WORDS = (*ENDINGS, "true", "None", "null", "12", "a", "b", "é", "\\", " ", "<", "[", "{", ",", "</tool_call>")

every_form = pytest.mark.parametrize("name", FORMS)
translated_forms = pytest.mark.parametrize("name", ["xml", "gemma"])


def walk(parser, grammar, rng):
    """A random text of the grammar, from a model that is fond of markers."""
    words = (*(word for word in WORDS if len(word.encode()) > 1), *parser.openers, "<parameter=")
    vocabulary = make_vocabulary(parser, words)
    tokens = vocabulary.tokens
    weights = np.array([60 if token.decode("latin1") in ENDINGS else 1 for token in tokens], dtype=float)
    weights += [25 * (token.decode(errors="replace") in (*WORDS, *words, "</s>")) for token in tokens]
    weights[tokens.index(b"\x01")] = 0
    matcher, text = make_matcher(vocabulary.guided, grammar), b""
    while True:
        allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: len(tokens)] > 0
        assert not matcher.is_error(), (text, matcher.get_error())
        [id_] = rng.choices(range(len(tokens)), cum_weights=np.cumsum(weights * allowed))
        if id_ == vocabulary.eos_token_id:
            return text.decode()
        matcher.consume_token(id_)
        text += tokens[id_]


@every_form
@pytest.mark.parametrize("has_special_markers", [False, True])
def test_random_walks_give_valid_calls(name, has_special_markers):
    parser, rng = make_parser(name, has_special_markers), random.Random(0)
    for tool_name, schema in SCHEMAS.items():
        tools = [Tool(tool_name, schema, is_strict=True), Tool(f"{tool_name}2", schema)]
        for is_parallel in (False, True):
            grammar = parser.write_grammar(tools, is_parallel)
            for _ in range(WALKS):
                text = walk(parser, grammar, rng)
                if name not in ("xml", "gemma") and HUGE_EXPONENT.search(text):
                    continue
                calls = read(parser, tools, text)
                assert len(calls) == 1 or (calls and is_parallel), text
                for call in calls:
                    assert isinstance(call, ToolCall), text
                    assert jsonschema.Draft202012Validator(schema).is_valid(call.arguments), (text, call)


def write_call(name, value):
    """A call of `f` whose argument `a` is this value, which holds no object with several keys."""
    match name:
        case "xml":
            text = value if isinstance(value, str) else json.dumps(value)
            return FORMS[name].write(text=text).replace("=text>", "=a>")
        case "gemma":
            text = json.dumps({"a": value}, separators=(",", ":")).replace('{"', "{").replace('":', ":")
            return "<|tool_call>call:f" + text.replace('"', '<|"|>') + "<tool_call|>"
        case _:
            return FORMS[name].write().replace('{"text": "hi"}', json.dumps({"a": value}))


@pytest.mark.parametrize("name", ["hermes", "xml", "gemma"])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": ["string", "integer", "null", "array"]}, ["12 a", "", "nul", 12, None, [1]], []),
        ({"anyOf": [{"type": "string", "maxLength": 1}, {"type": "integer", "maximum": 50}]}, ["a", 5], [51]),
        ({"type": "string", "oneOf": [{"const": "a"}, {"const": "ab"}]}, ["a", "ab"], ["b"]),
        ({"type": "string", "minLength": 1, "maxLength": 999}, ["<b>a|b</b>"], [""]),
        ({"enum": [f"v{number}" for number in range(3000)]}, ["v2999"], ["v3000"]),
        ({"type": "integer", "enum": [2**53 + 1]}, [2**53 + 1], ["a"]),
        ({"type": "string", "pattern": "b+"}, ["abc"], ["ac"]),
        ({"type": "string", "pattern": "^(?!x)", "maxLength": 2}, ["x"], ["xyz"]),
        ({"type": "string", "format": "date-time"}, ["2024-02-29T23:59:00Z"], ["2024-02-30T00:00:00Z"]),
        ({"type": "string", "format": "unheard-of"}, ["a"], []),
        ({"type": "array", "uniqueItems": True, "maxItems": 2}, [[], [1, 1]], [[1, 2, 3]]),
        (closed([], b=INTEGER), [{}, {"b": 1}], [{"c": 1}]),
        (closed([], b=INTEGER) | {"additionalProperties": True}, [{"c": "x"}], [{"b": "x"}]),
        (closed([], b=INTEGER) | {"anyOf": [{"required": ["b"]}]}, [{"b": 1}], [{"c": 1}]),
        ({"allOf": [closed([], b=INTEGER), closed(c=INTEGER)]}, [{"c": 1}], []),
    ],
)
def test_a_grammar_leaves_the_model_its_choices(name, schema, good, bad):
    parser, tools = make_parser(name), [Tool("f", closed(a=schema))]
    assert [value for value in good + bad if allows(parser, tools, write_call(name, value))] == good


@every_form
@pytest.mark.parametrize("has_special_markers", [False, True])
def test_only_listed_tools_and_keys_are_allowed(name, has_special_markers):
    parser, form = make_parser(name, has_special_markers), FORMS[name]
    assert allows(parser, [Tool("f", closed(text=STRING))], form.write())
    assert not allows(parser, [Tool("g", closed(text=STRING))], form.write())
    assert not allows(parser, [Tool("f", closed([], other=STRING))], form.write())
    assert not allows(parser, [Tool("f", {})], form.write())


@pytest.mark.parametrize("name", ["hermes", "xml", "gemma"])
@pytest.mark.parametrize(
    ("keyword", "schema"),
    [
        ("uniqueItems", {"type": "array", "uniqueItems": True}),
        ("not", {"not": {"const": 1}}),
        ("oneOf", {"oneOf": [INTEGER, {"type": "number"}]}),
        ("pattern", {"type": "string", "pattern": "(?=a)"}),
        ("format", {"type": "string", "format": "unheard-of"}),
    ],
)
def test_a_strict_tool_is_refused_for_what_cannot_be_enforced(name, keyword, schema):
    assert make_parser(name).write_grammar([Tool("f", closed(a=schema))], is_parallel=False)
    with pytest.raises(RequestError, match=f"'f'.*{keyword}.*'strict' to false"):
        make_parser(name).write_grammar([Tool("f", closed(a=schema), is_strict=True)], is_parallel=False)


def test_a_strict_tool_in_json_is_refused_for_an_integer_that_no_float_holds():
    tool = Tool("f", closed(a={"const": [-(2**53) - 1]}), is_strict=True)
    with pytest.raises(RequestError, match=r"'const'.*beyond 2\*\*53"):
        make_parser("hermes").write_grammar([tool], is_parallel=False)


@translated_forms
@pytest.mark.parametrize(
    ("keyword", "schema"),
    [
        ("allOf", closed(a={"allOf": [INTEGER, {"minimum": 1}]})),
        ("minimum", closed(a={"anyOf": [INTEGER, NULL], "minimum": 1})),
        ("type", closed(a={"anyOf": [INTEGER, NULL], "type": "null"})),
        ("anyOf", {"anyOf": [closed(a=INTEGER), closed(a=STRING)]}),
    ],
)
def test_a_strict_tool_is_refused_for_schemas_that_must_hold_together(name, keyword, schema):
    with pytest.raises(RequestError, match=f"use '{keyword}'"):
        make_parser(name).write_grammar([Tool("f", schema, is_strict=True)], is_parallel=False)


@pytest.mark.parametrize(
    ("name", "tool"),
    [
        ("xml", Tool("a>b", {})),
        ("xml", Tool("f", closed(**{"a\nb": NULL}))),
        ("xml", Tool("f", closed(a={"const": "\n</parameter>"}))),
        ("gemma", Tool("a{b", {})),
        ("gemma", Tool("f", closed(a={"const": '<|"|>'}))),
        ("mistral-args", Tool("a[ARGS]", {})),
    ],
)
def test_text_that_a_form_cannot_spell_is_refused(name, tool):
    with pytest.raises(RequestError, match=r"cannot (spell|write)"):
        make_parser(name).write_grammar([tool], is_parallel=False)


@every_form
def test_schemas_that_nothing_fits_are_refused(name):
    impossible = [{"$ref": "#/properties/a"}, {"enum": []}, {"type": "array", "minItems": 2, "maxItems": 1}]
    for schema in (STRING, *(closed(a=each) for each in impossible)):
        with pytest.raises(RequestError, match="'f'"):
            make_parser(name).write_grammar([Tool("f", schema)], is_parallel=False)


KEYWORDS = """$ref anyOf oneOf allOf type enum const properties required additionalProperties items
    prefixItems minItems maxItems minLength maxLength pattern format minimum exclusiveMaximum multipleOf"""
ODD_VALUES = [None, True, 0, -1, 2, 1.5, 10**30, float("nan"), "", "(", "/", "\ud800", "#", "string", "array"]
JUNK = st.recursive(
    st.sampled_from(ODD_VALUES),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYWORDS.split()), inner, max_size=3)
    ),
    max_leaves=4,
)


@settings(max_examples=200)
@given(schema=st.dictionaries(st.sampled_from(KEYWORDS.split()), JUNK, max_size=2), is_strict=st.booleans())
def test_any_schema_gives_a_grammar_that_compiles_or_a_request_error(schema, is_strict):
    for name in ("hermes", "xml", "gemma"):
        parser, tools = make_parser(name), [Tool("f", closed(a=schema), is_strict)]
        assert read(parser, tools, write_call(name, "x")) == [ToolCall("f", {"a": "x"})]
        try:
            grammar = parser.write_grammar(tools, is_parallel=False)
        except RequestError:
            continue
        assert any(make_matcher(make_vocabulary(parser).guided, grammar).compute_bitmask())


@every_form
def test_a_grammar_grows_in_step_with_its_schema(name):
    def size(count):
        links = {f"d{at}": {"$ref": f"#/$defs/d{at + 1}"} for at in range(count)}
        definitions = {key: closed([], a=link, b=link) for key, link in links.items()} | {f"d{count}": NULL}
        tool = Tool("f", closed([], **links) | {"$defs": definitions})
        return len(make_parser(name).write_grammar([tool], is_parallel=True))

    assert size(40) < 2.3 * size(20)


@every_form
def test_a_strict_tool_is_held_to_long_bounds_too(name):
    tools = [Tool("f", closed(text=STRING | {"maxLength": 100}), is_strict=True)]
    assert allows(make_parser(name), tools, FORMS[name].write(text="<" * 100))
    assert not allows(make_parser(name), tools, FORMS[name].write(text="<" * 101))


@every_form
def test_schemas_that_would_overflow_the_stack_of_llguidance_are_refused(name):
    chain = {f"d{at}": closed([], a={"$ref": f"#/$defs/d{(at + 1) % 1000}"}) for at in range(1000)}
    wide = closed([], **{f"k{at}": NULL for at in range(3000)})
    for schema in ({"$ref": "#/$defs/d0", "$defs": chain}, wide):
        with pytest.raises(RequestError, match="too many"):
            make_parser(name).write_grammar([Tool("f", schema)], is_parallel=False)
