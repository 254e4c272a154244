"""Formats, in the spellings of other servers and beside thinking and a begun answer."""

import pytest

from tests.agents import talks
from tests.agents.families import FAMILIES
from tests.agents.stage import PATHS

HELLO, SCHEMA = [{"role": "user", "content": "Hi"}], {"const": [1]}
TOOLS = [{"function": {"name": "weather", "parameters": talks.SCHEMA}}]


@pytest.mark.parametrize(
    "form", [{"type": "json_object", "schema": SCHEMA}, {"json_schema": {"schema": SCHEMA}}], ids=str
)
def test_a_schema_holds_wherever_in_the_format_it_stands(form, stage):
    stage.dictate("[ 2]")
    answer = stage.ask("chat", messages=HELLO, response_format=form, guided_whitespace_pattern="")
    assert answer["choices"][0]["message"]["content"] == "[1]"


def test_a_format_cannot_hold_for_an_answer_that_is_begun(stage):
    begun = [*HELLO, {"role": "assistant", "content": "["}]
    form = {"format": {"type": "json_schema", "schema": SCHEMA}}
    answer = stage.post(PATHS["messages"], {"messages": begun, "output_config": form})
    assert (answer.status, "cannot be begun" in answer.text) == (400, True)


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_is_made_though_the_thinking_was_never_closed(choice, stage):
    stage.dictate(f"<think>hm\n{FAMILIES['own'].calls}")
    (answer,) = stage.ask("chat", messages=HELLO, tools=TOOLS, tool_choice=choice)["choices"]
    assert (answer["message"]["reasoning"].strip(), answer["finish_reason"]) == ("hm", "tool_calls")
