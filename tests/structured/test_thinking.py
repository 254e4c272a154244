"""A constraint holds for the answer, and leaves the thinking before it free."""

import pytest

from engine import RequestOutputKind, SamplingParams
from tests.agents.families import FAMILIES
from tests.support.plugins import puppet
from tests.support.tiny import generate, open_engine
from tests.support.tokenizers import END_OF_TURN, byte_level_tokenizer

HELLO, YES = [{"role": "user", "content": "Hi"}], {"regex": "yes!"}
THINKING = "<think>\nhm\n</think>\n\n"


@pytest.fixture(scope="module")
def speaker(request, tiny, tmp_path_factory):
    """An engine whose markers are added tokens, special ones or plain text, and a way to dictate to it."""
    folder, tokenizer = tmp_path_factory.mktemp("speaker"), byte_level_tokenizer()
    if (kind := getattr(request, "param", "added")) != "plain":
        tokenizer.add_tokens(["<think>", "</think>"], special_tokens=kind == "special")
    tokenizer.add_tokens([">junk", "<tool_call>"])
    tokenizer.chat_template = FAMILIES["own"].make_tokenizer().chat_template
    tokenizer.save_pretrained(folder)

    def say(text, prompt=None, **params):
        puppet.dictate(folder / "script", tokenizer, text)
        return llm.stream(prompt or llm.render_chat(HELLO), SamplingParams(max_tokens=60, seed=0, **params))

    with open_engine(tiny.path, tokenizer=folder, plugins=[puppet], script=str(folder / "script")) as llm:
        yield llm, say


def parts(deltas):
    completions = [delta.outputs[0] for delta in deltas]
    return "".join(each.reasoning for each in completions), "".join(each.text for each in completions)


@pytest.mark.parametrize("speaker", ["added", "special"], indirect=True)
def test_in_a_chat_the_model_may_think_first_or_answer_at_once(speaker):
    _, say = speaker
    assert parts(say(f"{THINKING}no", structured_outputs=YES)) == ("hm\n", "yes!")
    assert parts(say("yes <think>", structured_outputs=YES)) == ("", "yes!")


@pytest.mark.parametrize("speaker", ["added", "special", "plain"], indirect=True)
def test_thinking_that_the_prompt_has_opened_must_be_closed(speaker):
    llm, say = speaker
    for prompt in ("a<think>\n", llm.get_tokenizer().encode("a<think>")):
        assert parts(say("hm</think>no", prompt, structured_outputs=YES)) == ("hm", "yes!")
    *_, last = say("hm", "a<think>", structured_outputs=YES, output_kind=RequestOutputKind.CUMULATIVE)
    assert END_OF_TURN not in last.outputs[0].token_ids
    assert last.outputs[0].reasoning.startswith("hm")


@pytest.mark.parametrize("speaker", ["plain"], indirect=True)
def test_the_answer_is_exactly_what_the_grammar_let_through(speaker):
    _, say = speaker
    assert parts(say("hm</think>junk", "a<think>", structured_outputs=YES)) == ("hm", "yes!")
    assert parts(say("", structured_outputs={"choice": [THINKING]})) == ("", THINKING)


def test_there_is_no_thinking_after_plain_text_or_where_the_template_has_closed_it(speaker):
    llm, say = speaker
    for prompt in ("Hi", llm.render_chat(HELLO, chat_template_kwargs={"enable_thinking": False})):
        assert parts(say(THINKING, prompt, structured_outputs=YES)) == ("", "yes!")


def test_the_thinking_is_apart_only_under_a_constraint_unless_that_is_asked_for(speaker):
    _, say = speaker
    assert parts(say(f"{THINKING}no")) == ("", f"{THINKING}no")
    assert parts(say(f"{THINKING}no", separate_reasoning=True)) == ("hm\n", "no")
    assert parts(say(THINKING, structured_outputs=YES, separate_reasoning=False)) == ("", f"{THINKING}yes!")


@pytest.mark.parametrize("speaker", ["added", "special", "plain"], indirect=True)
def test_stop_strings_count_only_in_the_answer(speaker):
    _, say = speaker
    apart = {"prompt": "a<think>", "separate_reasoning": True, "stop": ["\n\n", "!", "junk<"]}
    assert parts(say("a!\n\nb</think>\n\nyes\n\nno", **apart)) == ("a!\n\nb", "yes")
    assert parts(say("a</think>!b", **apart)) == ("a", "")
    assert parts(say("a</think>junk<b", **apart)) == ("a", "")
    assert parts(say("a!</think>\n\nyes!", **apart, structured_outputs={"regex": "yes!+"})) == ("a!", "yes")
    assert parts(say(" ye!s", separate_reasoning=True, stop="!")) == ("", " ye")
    assert parts(say("a!</think>b", **apart | {"separate_reasoning": False})) == ("", "a")


def test_a_call_ends_the_thinking_only_where_one_may_be_made(speaker):
    _, say = speaker
    text, call = "<think>hm\n<tool_call>f</think>yes!", {"choice": ["<tool_call>f"]}
    thought = "hm\n<tool_call>f", "yes!"
    assert parts(say(text, structured_outputs=call)) == ("hm\n", "<tool_call>f")
    assert parts(say(text, structured_outputs=YES)) == thought
    assert parts(say(text, separate_reasoning=True)) == thought
    assert parts(say(text, separate_reasoning=True, keep_special_tokens="<tool_call>"))[0] == "hm"
    assert parts(say("<think>a <tool_call></think>", structured_outputs=call))[0] == "a <tool_call>"


@pytest.mark.parametrize("kind", RequestOutputKind)
def test_its_tokens_are_counted_alike_for_any_kind_of_output(kind, speaker):
    llm, say = speaker
    expected = len(llm.get_tokenizer().encode(THINKING.rstrip(), add_special_tokens=False))
    for params in ({"separate_reasoning": True}, {"structured_outputs": YES}):
        counts = [[*say(text, output_kind=kind, **params)][-1] for text in (f"{THINKING}yes!", "yes!")]
        assert [each.outputs[0].num_reasoning_tokens for each in counts] == [expected, 0]


def test_the_parser_can_be_turned_off(tiny, speaker):
    tokenizer = speaker[0].get_tokenizer().name_or_path
    with open_engine(tiny.path, tokenizer=tokenizer, reasoning_parser="None") as llm:
        (output,) = generate(llm, "a<think>", SamplingParams(structured_outputs=YES))
    assert (output.outputs[0].reasoning, output.outputs[0].text) == ("", "yes!")
