"""An agent's conversation through each family's real chat template, with no parser named."""

import json

import jsonschema
import pytest

from tests.agents.families import CALLS, FAMILIES
from tests.agents.stage import staged_family
from tests.agents.talks import TALKS, TOOLS
from tests.structured.schemas import closed
from tests.support.tiny import BLOCK_SIZE


@pytest.fixture(scope="module", params=[name for name, family in FAMILIES.items() if family.template])
def family(request):
    return FAMILIES[request.param]


@pytest.fixture(scope="module")
def stage(family, model, tmp_path_factory):
    with staged_family(family, model, tmp_path_factory.mktemp("stage")) as stage:
        yield stage


@pytest.mark.parametrize("api", TALKS)
def test_a_round_trip(api, family, stage):
    talk = TALKS[api](stage, stream=True).say("RULE", "system").say("PLACE").say(api).say("LATE", "system")
    stage.dictate(f"{family.thinking}SEE{family.calls}")
    first = talk.ask()
    assert (first.reasoning, first.text, first.calls) == ("hm\n" if family.thinking else "", "SEE", CALLS)

    stage.dictate(f"{family.thinking}Rain")
    second = talk.answer_calls("WET", "DRY").ask()
    assert (second.reasoning, second.text, second.calls) == (first.reasoning, "Rain", [])
    assert second.num_cached_tokens > first.num_prompt_tokens - 2 * BLOCK_SIZE
    prompt = stage.prompts[-1]
    places = [prompt.index(word) for word in ("PLACE", "LATE", "Zürich", "WET", "DRY")]
    assert places == sorted(places)
    assert "SEE" not in prompt[prompt.index("Zürich") :]
    assert "RULE" in prompt
    assert "clock" in prompt

    stage.dictate(family.thinking + family.calls)
    assert talk.say("Again").ask().calls == CALLS
    stage.dictate(f"{family.thinking}Bye")
    assert talk.answer_calls("wet", "dry").say("REMINDER").ask().text == "Bye"
    assert "REMINDER" in stage.prompts[-1]


@pytest.mark.parametrize("choice", ["required", "weather"])
def test_a_forced_call_from_a_model_that_knows_no_tools(choice, family, stage):
    for seed in range(3):
        stage.dictate(f"{family.thinking}No")
        said = TALKS["chat"](stage, stream=False).say("Hi").ask(choice, is_parallel=False, seed=seed)
        ((name, arguments),) = said.calls
        assert (said.text, choice in ("required", name)) == ("", True)
        jsonschema.validate(arguments, TOOLS[name])


def test_with_tools_and_a_format_the_model_may_still_answer_or_call(family, stage):
    def ask(**arguments):
        return TALKS["chat"](stage, stream=False).say("Hi").ask(is_parallel=False, seed=0, **arguments)

    schema = closed(name={"type": "string", "maxLength": 9})
    stage.dictate(family.thinking + (text := json.dumps({"name": "weak"})))
    said = ask(schema=schema)
    assert (said.text, said.calls) == (text, [])

    stage.dictate(family.thinking + family.calls)
    forced = ask(choice="required").calls
    stage.dictate(family.thinking + family.calls)
    assert ask(schema=schema).calls == forced
