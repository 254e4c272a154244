import asyncio
import threading
import time

import psutil
import pytest

from engine import AsyncLLM, RequestError, SamplingParams
from engine.api.grammar import compiler, vetting_process
from engine.api.grammar.params import MAX_GRAMMAR_CHARACTERS
from tests.support.tiny import OPTIONS, generate, open_engine

DEPTH = 15_000
CHAIN = "start: a0\n" + "".join(f'a{n}: "x" a{n + 1}\n' for n in range(DEPTH)) + f'a{DEPTH}: "y"'
REFERENCES = {
    "$ref": "#/$defs/0",
    "$defs": {**{str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(DEPTH)}, str(DEPTH): {}},
}
SLOW = {"regex": "a?b*" * 50_000}
YES = SamplingParams(structured_outputs={"choice": ["yes"]})


def vetting_processes():
    children = psutil.Process().children()
    return [
        each for each in children if each.status() != "zombie" and vetting_process.__name__ in each.cmdline()
    ]


@pytest.mark.parametrize(
    ("constraint", "words"),
    [
        ({"json": {"type": "integr"}}, "Invalid type: integr"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json": {"$ref": "#/$defs/absent"}}, "absent"),
        ({"json": {"$ref": "#"}}, "no text can complete it"),
        ({"json": {"const": float("nan")}}, "not JSON"),
        ({"json": {"items": {"enum": [[2**53 + 1]]}}}, "9007199254740993 is beyond"),
        ({"json": "[1]"}, "structured_outputs.json: "),
        ({"regex": "a", "disable_any_whitespace": 7}, "structured_outputs.disable_any_whitespace: "),
        ({"json": {}, "whitespace_pattern": "("}, "unclosed group"),
        ({"regex": "a(?=b)"}, "look-around"),
        ({"regex": "\ud83d"}, "not valid Unicode"),
        ({"choice": ["\ud83d"]}, "not valid Unicode"),
        ({"grammar": 'start: "a"\nb: ('}, r"2\(\d\)"),
        ({"grammar": 'start: "a" absent'}, "absent"),
        ({"grammar": "root ::= absent"}, "absent"),
        ({"grammar": 'answer ::= "a"'}, "No 'root' rule"),
        ({"grammar": r'root ::= "\ud83d"'}, "ud83d is not a character"),
        ({"grammar": "start: <|absent|>"}, "unknown special token"),
        ({"grammar": CHAIN}, "go too deep"),
        ({"json": REFERENCES}, "go too deep"),
        ({"choice": ["a" * MAX_GRAMMAR_CHARACTERS]}, "the limit is 1,048,576"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_bad_constraint_is_refused_with_its_cause_and_the_next_is_served(constraint, words, cpu_llm):
    with pytest.raises(RequestError, match=words) as caught:
        generate(cpu_llm, "a", SamplingParams(structured_outputs=constraint))
    assert len(str(caught.value)) < 500
    new = SamplingParams(structured_outputs={"choice": [words]}, max_tokens=100)
    assert generate(cpu_llm, "a", new)[0].outputs[0].text == words


def test_an_error_gives_no_advice_that_only_our_code_could_follow(cpu_llm):
    grammar = 'start: "z" (' + " | ".join(f'"a" "{n}"' for n in range(12_000)) + ")"
    (output,) = generate(cpu_llm, "a", SamplingParams(structured_outputs={"grammar": grammar}))
    assert output.outputs[0].stop_reason.endswith("max is 10000. Simplify that.")


def test_a_schema_reads_no_file(cpu_llm, tmp_path):
    (path := tmp_path / "schema.json").write_text('{"const": 1}')
    with pytest.raises(RequestError, match="is not present"):
        generate(cpu_llm, "a", SamplingParams(structured_outputs={"json": {"$ref": path.as_uri()}}))


def test_a_grammar_that_exhausts_its_lexer_on_the_way_fails_no_other_request(cpu_llm, tiny):
    def answer(*firsts):
        constraint = {"regex": "yes|qq" + "a?b*" * 3000}
        biases = [
            dict.fromkeys(tiny.tokenizer.encode(first, add_special_tokens=False), 100) for first in firsts
        ]
        params = [SamplingParams(structured_outputs=constraint, logit_bias=bias) for bias in biases]
        return [output.outputs[0] for output in generate(cpu_llm, ["a"] * len(params), params)]

    (failed,), (later,) = answer("q"), answer("y")
    assert (failed.finish_reason, later.text) == ("error", "yes")
    assert "too many expressions" in failed.stop_reason


def test_a_large_call_compiles_for_a_few_of_its_completions(cpu_llm, monkeypatch):
    compiled, make = [], compiler.make_matcher
    monkeypatch.setattr(compiler, "make_matcher", lambda *given: compiled.append(1) or make(*given))
    params = [SamplingParams(structured_outputs={"regex": "a"}, seed=seed, n=2) for seed in range(1000)]
    cpu_llm._front.admission.admit([[5]] * len(params), params, default_kind=None)
    assert 2 <= len(compiled) <= 128


def test_others_are_served_while_a_grammar_compiles(tiny, monkeypatch):
    async def answer(llm, params):
        return [output async for output in llm.generate("a", params)][-1].outputs[0].text

    async def main():
        async with AsyncLLM(tiny.path, **OPTIONS, distributed_executor_backend="uni") as llm:
            slow = asyncio.create_task(answer(llm, SamplingParams(structured_outputs=SLOW)))
            await asyncio.sleep(0)
            texts = await asyncio.gather(answer(llm, SamplingParams(min_tokens=16)), answer(llm, YES))
            assert (texts[1], slow.done()) == ("yes", False)
            with pytest.raises(RequestError, match="more than 3 seconds"):
                await slow
            monkeypatch.setattr("subprocess.Popen", lambda *_, **__: pytest.fail("it is tried again"))
            with pytest.raises(RequestError, match="more than 3 seconds"):
                await answer(llm, SamplingParams(structured_outputs=SLOW))

    asyncio.run(main())


def test_a_known_grammar_waits_for_no_new_one_and_each_is_tried_once(tiny, monkeypatch):
    tried, may_end = [], threading.Event()

    def try_slowly(vetting, lexicon, text):
        tried.append(may_end.wait(60))
        return vetting_process.Verdict(error="it is slow")

    async def main():
        async with AsyncLLM(tiny.path, **OPTIONS, distributed_executor_backend="uni") as llm:
            (await llm.submit("a", YES)).abort()
            monkeypatch.setattr("engine.api.grammar.vetting.Vetting._try", try_slowly)
            new = SamplingParams(structured_outputs={"regex": "new"})
            retries = asyncio.gather(*(llm.submit("a", new) for _ in range(40)), return_exceptions=True)
            await asyncio.sleep(0.2)
            assert [output async for output in llm.generate("a", YES)][-1].outputs[0].text == "yes"
            may_end.set()
            assert all("it is slow" in str(error) for error in await retries)

    asyncio.run(main())
    assert tried == [True]


def test_the_vetting_process_is_replaced_when_lost_and_ends_with_the_engine(tiny):
    others = set(vetting_processes())
    with open_engine(tiny.path) as llm:
        assert set(vetting_processes()) == others
        generate(llm, "a", YES)
        (first,) = set(vetting_processes()) - others
        first.kill()
        while first.status() != psutil.STATUS_ZOMBIE or first.num_threads() > 1:
            time.sleep(0.01)
        assert (
            generate(llm, "a", SamplingParams(structured_outputs={"regex": "no"}))[0].outputs[0].text == "no"
        )
        assert len(set(vetting_processes()) - others) == 1
    assert set(vetting_processes()) == others
