"""Replies and requests, held against the types of OpenAI's and Anthropic's own packages."""

import json
import re

import pytest
from anthropic import types as anthropic_types
from anthropic.types import message_create_params
from openai import types as openai_types
from openai.types import chat, completion_create_params, responses
from pydantic import TypeAdapter

from engine import SamplingParams
from engine.server.bodies import ChatBody, CompletionBody
from engine.server.messages.request import MessagesBody
from engine.server.responses.request import ResponsesBody
from tests.agents.stage import CONTEXT, PATHS
from tests.agents.test_requests import HELLO, OWN, TOOLS, call

THINKING = {"type": "adaptive"}
REQUESTS = {
    "chat": {"messages": HELLO, "logprobs": True, "top_logprobs": 2},
    "responses": {"input": "Hi"},
    "messages": {"messages": HELLO, "thinking": THINKING},
}
TYPES = {
    "chat": (chat.ChatCompletion, chat.ChatCompletionChunk),
    "responses": (responses.Response, responses.ResponseStreamEvent),
    "messages": (anthropic_types.Message, anthropic_types.RawMessageStreamEvent),
}
# They are about accounts, storage, caching and speed.
CHANGE_NO_RESULT = {
    *("access_programs", "inference_geo", "safety_identifier", "user", "user_profile_id", "workspace_id"),
    *("background_options", "diagnostics", "metadata", "storage_routing", "store"),
    *("cache_control", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("prediction", "service_tier", "speed"),
    # And these are about images and hosted tools, which are refused.
    *("image", "max_tool_calls"),
    # A hint that no template takes, and that clients send unasked.
    "verbosity",
}


def check(kind, content):
    return TypeAdapter(kind).validate_json(json.dumps(content), strict=True)


def events_of(answer):
    events = map(json.loads, re.findall(r"^data: ({.*)$", answer.text, re.MULTILINE))
    return [event for event in events if event.get("type") != "ping"]


@pytest.mark.parametrize("api", PATHS)
@pytest.mark.parametrize("max_tokens", [500, 9], ids=["finished", "cut off"])
def test_every_reply_and_event_is_of_the_official_type(api, max_tokens, stage):
    body = REQUESTS[api] | {"tools": TOOLS[api], "max_tokens": max_tokens}
    stage.dictate(said := f"{OWN.thinking}So{call('weather', days=1)}")
    check(TYPES[api][0], stage.ask(api, **body))
    stage.dictate(said)
    answer = stage.post(PATHS[api], body | {"stream": True, "stream_options": {"include_usage": True}})
    assert len(check(list[TYPES[api][1]], events_of(answer))) > 2


def test_so_are_completions_models_and_counts(stage):
    stage.dictate("So")
    body = {"prompt": "Hi", "logprobs": 2}
    check(openai_types.Completion, stage.post("/v1/completions", body).json)
    stage.dictate("So")
    # The type has no room for the null that OpenAI, too, sends as the finish_reason of earlier chunks.
    check(openai_types.Completion, events_of(stage.post("/v1/completions", body | {"stream": True}))[-1])
    assert check(list[openai_types.Model], [card.to_dict() for card in stage.client.models.list()])
    check(
        anthropic_types.MessageTokensCount, stage.post("/v1/messages/count_tokens", {"messages": HELLO}).json
    )


@pytest.mark.parametrize("api", PATHS)
def test_so_is_every_error(api, stage):
    stuck = {"structured_outputs": {"regex": "zq"}, "bad_words": ["zq"], "reasoning_effort": "none"}
    body = {"messages": HELLO, "input": "Hi"}
    answers = [stage.post(PATHS[api], body | fields) for fields in ({"top_p": 2}, {"model": "x"})]
    answers.append(stage.post(PATHS[api], body, {"Content-Length": str(2**30)}))
    assert [answer.status for answer in answers] == [400, 404, 413]
    events = events_of(stage.post(PATHS[api], body | stuck | {"stream": True}))
    if api == "responses":
        check(list[responses.ResponseStreamEvent], events)
    errors = [*(answer.json for answer in answers), next(event for event in events if "error" in event)]
    if api == "messages":
        check(list[anthropic_types.ErrorResponse], errors)
    else:
        check(list[openai_types.ErrorObject], [each["error"] for each in errors])


@pytest.mark.parametrize(
    ("body", "official"),
    [
        (CompletionBody, completion_create_params.CompletionCreateParamsStreaming),
        (ChatBody, chat.completion_create_params.CompletionCreateParamsStreaming),
        (ResponsesBody, responses.response_create_params.ResponseCreateParamsStreaming),
        (MessagesBody, message_create_params.MessageCreateParamsStreaming),
    ],
)
def test_every_official_field_is_read_or_refused_or_changes_nothing(body, official):
    known = {*body.model_fields, *SamplingParams.model_fields, *body.refusals, *CHANGE_NO_RESULT}
    assert official.__annotations__.keys() - known == set()


def test_a_message_tells_the_contexts_end_from_its_own_limit(stage):
    long = [{"role": "user", "content": "z" * (CONTEXT - 60)}]
    room = CONTEXT - stage.anthropic.messages.count_tokens(model="m", messages=long).input_tokens
    for max_tokens, reason in (room, "max_tokens"), (room + 1, "model_context_window_exceeded"):
        stage.dictate("z" * 99)
        assert stage.ask("messages", messages=long, max_tokens=max_tokens)["stop_reason"] == reason


def test_omitted_thinking_is_not_shown_but_comes_back(stage):
    arguments = {
        "model": "m",
        "messages": HELLO,
        "max_tokens": 99,
        "thinking": THINKING | {"display": "omitted"},
    }
    stage.dictate(f"{OWN.thinking}So")
    whole = stage.anthropic.messages.create(**arguments)
    stage.dictate(f"{OWN.thinking}So")
    with stage.anthropic.messages.stream(**arguments) as stream:
        assert stream.get_final_message().content[0].to_dict() == whole.content[0].to_dict()
    assert (whole.content[0].thinking, whole.content[1].text) == ("", "So")
    reply = {"role": "assistant", "content": [block.to_dict() for block in whole.content]}
    stage.ask("messages", messages=[*HELLO, reply, *HELLO])
    assert "<think>\nhm" in stage.prompts[-1]


def test_the_rarer_fields_of_a_message_reach_the_prompt(stage):
    passing = [
        {"role": "system", "content": text, "clear_at": "next_user_message"} for text in ("Old", "New")
    ]
    failed = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "status": "failed"}]}
    stage.ask(
        "messages",
        messages=[*HELLO, passing[0], {"role": "assistant", "content": "So"}, failed, passing[1]],
        tools=[TOOLS["messages"][0] | {"input_examples": [{"city": "Zürich"}]}],
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    )
    words = "Old", "New", "Error:", "Zürich"
    assert [word in stage.prompts[-1] for word in words] == [False, True, True, True]


def test_each_apis_effort_reaches_the_template(stage, monkeypatch):
    monkeypatch.setattr(stage.tokenizer, "chat_template", "effort {{ reasoning_effort }}")
    stage.ask("chat", messages=HELLO, reasoning_effort="low")
    stage.ask("responses", input="Hi", reasoning={"effort": "low"})
    stage.ask("messages", messages=HELLO, thinking=THINKING, output_config={"effort": "low"})
    assert stage.prompts[-3:] == ["effort low"] * 3
    stage.ask("messages", messages=HELLO, thinking=THINKING, output_config={"effort": "high"})
    assert stage.prompts[-1] == "effort "


def test_a_response_can_leave_out_the_thinking_of_earlier_turns(stage):
    def thought(text):
        return {"type": "reasoning", "content": [{"type": "reasoning_text", "text": text}]}

    made = {"type": "function_call", "call_id": "c", "name": "weather", "arguments": "{}"}
    items = [*HELLO, thought("Old"), {"role": "assistant", "content": "So"}, *HELLO, thought("New"), made]
    for context, expected in ("auto", [True, True]), ("current_turn", [False, True]):
        stage.ask("responses", input=items, reasoning={"context": context})
        assert [word in stage.prompts[-1] for word in ("Old", "New")] == expected


def test_an_earlier_refusal_is_what_the_model_said_and_usual_values_are_taken(stage):
    usual = {"verbosity": "low", "modalities": ["text"], "function_call": "auto", "best_of": 1}
    stage.ask(
        "chat", messages=[*HELLO, {"role": "assistant", "content": None, "refusal": "No"}, *HELLO], **usual
    )
    assert "assistant:No<|end|>" in stage.prompts[-1]
