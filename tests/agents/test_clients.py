"""The official clients against `engine serve`, whose model says what the test dictates."""

import json

import anthropic
import jsonschema
import openai
import pytest

from tests.agents.families import CALLS, FAMILIES
from tests.agents.stage import CONTEXT, ROOMY
from tests.agents.talks import SCHEMA, TALKS, TOOLS
from tests.structured.schemas import Owner
from tests.support.plugins import puppet
from tests.support.server import Server, anthropic_client
from tests.support.tiny import BLOCK_SIZE

OWN, KEY = FAMILIES["own"], "sk-right"
REFUSALS = openai.BadRequestError, anthropic.BadRequestError


@pytest.fixture(scope="module")
def server(model, device, tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("server"), OWN.make_tokenizer()
    tokenizer.save_pretrained(folder / "tokenizer")
    options = {"device": device, "tokenizer": folder / "tokenizer", "served_model_name": "m", "api_key": KEY}
    options |= {"plugins": puppet.__name__, "script": folder / "script", "async_scheduling": False}
    with Server(
        model.path, folder, "--enable-auto-tool-choice", with_hazards=False, **ROOMY | options
    ) as server:
        server.dictate = lambda text: puppet.dictate(folder / "script", tokenizer, text)
        yield server.wait_ready()
        assert "Traceback" not in server.log
        assert server.health()["restarts"] == 0


@pytest.fixture(params=[(api, stream) for api in TALKS for stream in (False, True)], ids=str)
def talk(request, server):
    api, stream = request.param
    return TALKS[api](server, stream).say(f"What is the weather? ({request.node.name})")


def test_a_round_trip_whose_second_turn_hits_the_prefix_cache(talk, server):
    server.dictate(said := f"{OWN.thinking}Let me see.\n{OWN.calls}")
    first = talk.ask()
    assert (first.reasoning, first.text, first.calls) == ("hm\n", "Let me see.", CALLS)
    assert len(set(talk.call_ids)) == 2

    server.dictate("Rain 🌧")
    second = talk.answer_calls("wet", "dry").ask()
    assert (second.reasoning, second.text, second.calls) == ("", "Rain 🌧", [])
    # The reply comes back through the client token for token, so it is cached too.
    num_said = server.call("/tokenize", {"prompt": said, "add_special_tokens": False}).json["count"]
    assert second.num_cached_tokens > first.num_prompt_tokens + num_said - BLOCK_SIZE


def test_malformed_calls_and_calls_of_other_tools_come_back_as_text(talk, server):
    broken = '<tool_call>\n{"name": "weather", "arguments": {"city": }\n</tool_call> '
    broken += '<tool_call>{"name": "other", "arguments": {}}</tool_call>'
    server.dictate(f'{broken}<tool_call>{{"name": "clock", "arguments": {{}}}}</tool_call>')
    said = talk.ask()
    assert (said.text, said.calls) == (broken, [("clock", {})])


@pytest.mark.parametrize("choice", ["required", "weather"])
def test_a_forced_call_comes_after_the_thinking_whatever_the_model_would_say(choice, talk, server):
    server.dictate(f"{OWN.thinking}I would rather not.")
    said = talk.ask(choice, is_parallel=False, seed=1)
    ((name, arguments),) = said.calls
    assert (said.reasoning, said.text) == ("hm\n", "")
    assert name in (TOOLS if choice == "required" else [choice])
    jsonschema.validate(arguments, TOOLS[name])


def test_required_calls_may_be_parallel_unless_that_is_turned_off(talk, server):
    for choice, is_parallel, expected in [
        ("required", None, CALLS),
        ("required", False, CALLS[:1]),
        ("weather", None, CALLS[:1]),
        ("auto", False, CALLS[:1]),
    ]:
        server.dictate(OWN.calls)
        assert (
            type(talk)(server, talk.stream).say("Hi").ask(choice, is_parallel=is_parallel).calls == expected
        )


def test_with_the_choice_none_the_tools_are_shown_but_not_called(talk, server):
    server.dictate(OWN.calls)
    said = type(talk)(server, talk.stream).say("Hi").ask("none")
    assert (said.calls, "<tool_call>" in said.text) == ([], False)
    server.dictate("")
    assert said.num_prompt_tokens == type(talk)(server, talk.stream).say("Hi").ask().num_prompt_tokens


def test_under_a_format_the_model_calls_a_tool_or_answers_in_that_format(talk, server):
    server.dictate(OWN.thinking + OWN.calls)
    assert talk.ask(schema=SCHEMA).calls == CALLS
    server.dictate(f'{OWN.thinking}{{"city": "Bern", "days": 30}} and so on')
    said = talk.answer_calls("wet", "dry").ask(schema=SCHEMA, seed=0)
    assert (said.reasoning, json.loads(said.text), said.calls) == ("hm\n", {"city": "Bern", "days": 3}, [])


def test_a_bad_schema_is_a_400_before_any_event(talk):
    with pytest.raises(REFUSALS, match="Invalid type: integr"):
        talk.ask(schema={"type": "integr"})
    with pytest.raises(REFUSALS, match="the limit is 1,048,576"):
        talk.ask(schema={"enum": ["a" * 2**20]})


@pytest.mark.parametrize("api", TALKS)
def test_a_call_that_is_cut_off_comes_back_as_text(api, server):
    server.dictate(OWN.calls)
    said = TALKS[api](server, stream=api != "chat").say("Hi").ask("required", max_tokens=20)
    assert (said.is_cut_off, said.calls) == (True, [])
    assert said.text.startswith('<tool_call>\n{"name": ')
    assert OWN.calls.startswith(said.text)


def test_the_clients_parse_into_their_own_classes(server):
    text, hello = '{"pet": {"kind": "cat", "lives": 7}}', [{"role": "user", "content": "Hi"}]
    server.dictate(text)
    chat = server.client.chat.completions.parse(model="m", messages=hello, response_format=Owner)
    server.dictate(text)
    response = server.client.responses.parse(model="m", input="Hi", text_format=Owner)
    server.dictate(text)
    message = server.anthropic.messages.parse(model="m", messages=hello, max_tokens=99, output_format=Owner)
    parsed = [chat.choices[0].message.parsed, response.output_parsed, message.parsed_output]
    assert parsed == [Owner.model_validate_json(text)] * 3


def test_an_overlong_prompt_is_told_in_each_clients_own_words(talk):
    with pytest.raises(REFUSALS) as caught:
        talk.say("z" * CONTEXT).ask()
    error = caught.value.body.get("error", caught.value.body)
    assert error["message"].startswith(f"This model's maximum context length is {CONTEXT}")
    assert (error.get("code") == "context_length_exceeded") == (type(talk) is not TALKS["messages"])
    assert ("prompt is too long" in error["message"]) == (type(talk) is TALKS["messages"])


def test_anthropics_client_sends_its_key_either_way_and_gets_its_own_errors(server):
    def count(client, model="m"):
        return client.messages.count_tokens(model=model, messages=[{"role": "user", "content": "Hi"}])

    assert count(anthropic.Anthropic(base_url=server.url, auth_token=KEY)) == count(server.anthropic)
    with pytest.raises(anthropic.AuthenticationError) as unknown_key:
        count(anthropic_client(server.url, "sk-wrong"))
    with pytest.raises(anthropic.NotFoundError) as unknown_model:
        count(server.anthropic, "claude")
    assert [
        (each.value.body["type"], each.value.body["error"]["type"]) for each in (unknown_key, unknown_model)
    ] == [
        ("error", "authentication_error"),
        ("error", "not_found_error"),
    ]
