"""Which parsers a server has, and what it does without them."""

import jsonschema
import openai
import pytest

from tests.agents.families import FAMILIES
from tests.agents.stage import staged, staged_family
from tests.agents.talks import SCHEMA, TALKS, ChatTalk
from tests.support.plugins import shouting

OWN = FAMILIES["own"]


@pytest.mark.parametrize("is_named", [False, True], ids=["by its template", "by name"])
def test_a_plugin_adds_parsers(is_named, model, tmp_path):
    options = {"reasoning_parser": "Brackets", "server_options": {"tool_call_parser": "shouting"}}
    options = options if is_named else {"chat_template": "{{ tools }}{{ messages }} [[ ]] CALL </think>"}
    with staged_family(OWN, model, tmp_path, plugins=[shouting], **options) as stage:
        stage.dictate('[[hm]]So CALL weather {"city": "Hey!"}!')
        said = ChatTalk(stage, stream=True).say("Hi").ask()
        assert (said.reasoning, said.text, said.calls) == ("hm", "So", [("weather", {"city": "Hey!"})])
        with pytest.raises(openai.BadRequestError, match="the tool parser 'shouting' has none"):
            ChatTalk(stage, stream=False).say("Hi").ask("required")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"server_options": {"tool_call_parser": "none"}}, "No parser reads"),
        ({"chat_template": "{{ tools }}{{ messages }}"}, "No parser reads"),
        (
            {"chat_template": "{{ messages }}", "server_options": {"tool_call_parser": "gemma4"}},
            "shows no tools",
        ),
        ({"server_options": {"enable_auto_tool_choice": False}}, "no-enable-auto-tool-choice"),
    ],
)
def test_calls_that_could_not_be_read_are_refused(options, words, model, tmp_path):
    with staged_family(OWN, model, tmp_path, **options) as stage:
        with pytest.raises(openai.BadRequestError, match=words):
            ChatTalk(stage, stream=False).say("Hi").ask()
        stage.dictate("Hello")
        assert ChatTalk(stage, stream=False).say("Hi").ask("none").text == "Hello"


@pytest.mark.hub
def test_a_real_model_whose_template_has_no_tools_completes_a_round_trip_on_every_api():
    with staged("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu", max_model_len=1024) as stage:
        for make_talk in TALKS.values():
            talk = make_talk(stage, stream=True).say("What is the weather in Paris, for 2 days?")
            first = talk.ask("weather", temperature=0)
            ((_, arguments),) = first.calls
            jsonschema.validate(arguments, SCHEMA)
            assert arguments["city"] == "Paris"
            # OpenAI's helper raises on a reply that is cut off.
            talk.stream = False
            second = talk.answer_calls("It is snowing.").ask("none", max_tokens=12, temperature=0)
            assert second.text
            assert second.num_cached_tokens >= first.num_prompt_tokens
