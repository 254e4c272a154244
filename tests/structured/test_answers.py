"""A random model knows nothing of JSON, so whatever fits in its answers is the grammar's doing."""

import json
import re

import jsonschema
import numpy as np
import pytest
import torch

from engine import RequestError, SamplingParams, StructuredOutputsParams
from tests.structured.schemas import SCHEMAS, Owner, closed
from tests.support.reference import FLOAT32_TOLERANCE, assert_idle, reference_logits
from tests.support.stalls import neither_compiling_nor_waiting
from tests.support.tiny import VOCAB_SIZE, generate, open_engine, random_prompts, tokens_of
from tests.support.tokenizers import END_OF_TURN, EOS


def constrained(constraint, **params):
    return SamplingParams(**{"max_tokens": 230, "seed": 0, **params}, structured_outputs=constraint)


def answers(llm, constraint, **params):
    (output,) = generate(llm, "the dog", constrained(constraint, **{"n": 12, **params}))
    assert {each.finish_reason for each in output.outputs} == {"stop"}
    return [each.text for each in output.outputs]


@pytest.mark.parametrize("name", SCHEMAS)
def test_json_fits_its_schema(name, llm):
    texts = answers(llm, {"json": SCHEMAS[name], "whitespace_pattern": "[ \n]"})
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMAS[name], format_checker=jsonschema.FormatChecker())
    assert len(set(texts)) > 1


def test_a_schema_may_be_text_or_a_pydantic_class(cpu_llm):
    forms = Owner, "\ufeff" + json.dumps(SCHEMAS["union"], indent=1), SCHEMAS["union"]
    first, *others = (answers(cpu_llm, StructuredOutputsParams(json=form)) for form in forms)
    assert others == [first, first]
    assert {Owner.model_validate_json(text).pet.kind for text in first} == {"cat", "dog"}


GBNF = '\ufeff# sums\r\nroot ::= term ("+" term){1,2}\r\nterm ::= [0-9] | "(" [a-c] ")"\r\n'
SUMS = r"(\d|\([a-c]\))(\+(\d|\([a-c]\))){1,2}"


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"^\d{2,3}/[é😀]\n#$"}, r"\d{2,3}/[é😀]\n#"),
        ({"regex": ""}, ""),
        ({"choice": ["the", "the dog", 'a\\"\n', "</s>", "日本", ""]}, r'the|the dog|a\\"\n|</s>|日本|'),
        ({"grammar": GBNF}, SUMS),
        ({"grammar": 'start: term ("+" term){1,2}\nterm: /[0-9]/ | "(" /[a-c]/ ")" // root ::='}, SUMS),
        ({"regex": "z{1,3}", "alternative_grammar": 'root ::= "zq" | "a"'}, "z{1,3}|zq|a"),
    ],
    ids=["regex", "empty", "choice", "GBNF", "Lark", "either"],
)
def test_the_other_forms(constraint, pattern, llm):
    assert all(re.fullmatch(pattern, text, re.ASCII) for text in answers(llm, constraint))


def test_either_alternative_can_be_reached_past_what_they_share(cpu_llm):
    constraint = {"json": {"const": {"z": 1}}, "disable_any_whitespace": True}
    constraint["alternative_grammar"] = r'start: "{\"z\":2"'
    assert set(answers(cpu_llm, constraint, temperature=100)) == {'{"z":1}', '{"z":2'}


def test_any_json_object(cpu_llm, tiny):
    closing = dict.fromkeys(tiny.tokenizer.encode('"}]', add_special_tokens=False), 6)
    values = list(map(json.loads, answers(cpu_llm, {"json_object": True}, logit_bias=closing)))
    assert {type(value) for value in values} == {dict}
    assert any(values)


def test_whitespace_is_bounded_or_ruled_out(cpu_llm, tiny):
    spaces = dict.fromkeys(tiny.tokenizer.encode("\n\t", add_special_tokens=False), 100)
    schema = closed(a={"const": 1})
    (loose,) = answers(cpu_llm, {"json": schema}, logit_bias=spaces, n=1)
    assert json.loads(loose) == {"a": 1}
    assert "\n" + "\t" * 10 in loose
    assert answers(cpu_llm, {"json": schema, "disable_any_whitespace": True}, n=1) == ['{"a":1}']


def test_additional_properties_can_be_ruled_out(cpu_llm, tiny):
    inner = {"type": "object", "properties": {"properties": {"const": {"properties": 1}}}}
    inner["required"] = ["properties"]
    schema = {"type": "object", "properties": {"a": {"$ref": "#/$defs/b"}}, "required": ["a"]}
    constraint = {"json": schema | {"$defs": {"b": inner}}, "disable_additional_properties": True}
    commas = dict.fromkeys(tiny.tokenizer.encode(",", add_special_tokens=False), 100)
    (text,) = answers(cpu_llm, constraint | {"disable_any_whitespace": True}, logit_bias=commas, n=1)
    assert json.loads(text) == {"a": {"properties": {"properties": 1}}}
    assert "additionalProperties" not in inner


def test_the_allowed_tokens_keep_their_odds_and_raw_logprobs_are_untouched(tiny, device):
    choices, (prompt,) = ["the dog", "then", "a"], random_prompts(9)
    pieces = [tiny.tokenizer.decode([id_]) for id_ in range(len(tiny.tokenizer))]
    fitting = [id_ for id_, piece in enumerate(pieces) if any(each.startswith(piece) for each in choices)]
    logits = reference_logits(tiny.model, prompt)[-1]
    masked = torch.full_like(logits, -torch.inf).index_copy(0, torch.tensor(fitting), logits[fitting])
    for mode, expected in ("raw_logprobs", logits), ("processed_logprobs", masked):
        with open_engine(tiny.path, device=device, logprobs_mode=mode) as llm:
            (output,) = generate(llm, [prompt], constrained({"choice": choices}, logprobs=-1))
        found = torch.tensor([output.outputs[0].logprobs[0][id_].logprob for id_ in range(VOCAB_SIZE)])
        torch.testing.assert_close(found, expected.log_softmax(0), rtol=0, atol=FLOAT32_TOLERANCE)


@pytest.mark.parametrize(
    "options",
    [
        {"async_scheduling": True, "num_gpu_blocks_override": 8},
        {"tensor_parallel_size": 2, "pipeline_parallel_size": 2},
    ],
    ids=["overlapped and preempted", "split"],
)
def test_a_mixed_batch_gives_what_each_gives_alone(options, cpu_llm, tiny):
    constraints = [None, {"regex": "[a-z ]{30}"}, *({"json": schema} for schema in SCHEMAS.values())] * 2
    params = [constrained(each, seed=seed, max_tokens=60) for seed, each in enumerate(constraints)]
    prompts = random_prompts(*range(5, 5 + len(params)))
    alone = [
        tokens_of(generate(cpu_llm, [prompt], own))[0] for prompt, own in zip(prompts, params, strict=True)
    ]
    with open_engine(tiny.path, **options) as llm:
        assert tokens_of(generate(llm, prompts, params)) == alone
        assert bool(llm.get_stats().num_preemptions) == ("async_scheduling" in options)
        assert_idle(llm)


def test_an_answer_ends_with_its_grammar_and_not_before(llm):
    eager = {"logit_bias": {EOS: 100, END_OF_TURN: 90}, "n": 1}
    assert answers(llm, {"regex": "z{3,9}"}, **eager) == ["zzz"]
    assert answers(llm, {"regex": "z{3,9}"}, **eager, ignore_eos=True) == ["zzz"]
    assert answers(llm, {"regex": "z{3,9}"}, **eager, min_tokens=5) == ["zzzzz"]
    assert answers(llm, {"regex": "z{3,9}"}, **eager, min_tokens=50) == ["z" * 9]
    assert answers(llm, {"regex": "z{3}"}, n=1, max_tokens=3) == ["zzz"]
    (cut,) = generate(llm, "a", constrained({"regex": "z{3}"}, max_tokens=2))[0].outputs
    assert (cut.text, cut.finish_reason) == ("zz", "length")


def test_an_answer_that_cannot_go_on_fails_alone(llm):
    params = [
        constrained({"regex": "zq"}, bad_words=["zq"]),
        constrained({"grammar": 'start: "z" loop\nloop: loop'}),
        constrained({"regex": "zq"}),
    ]
    params[1].min_tokens = 5
    banned, endless, fine = (output.outputs[0] for output in generate(llm, ["a"] * 3, params))
    assert (banned.finish_reason, endless.finish_reason, fine.text) == ("error", "error", "zq")
    assert "bad_words or min_tokens rule out all that would fit" in banned.stop_reason
    assert "no text can complete it" in endless.stop_reason


def test_it_needs_a_tokenizer_but_no_text(cpu_llm, tiny):
    (output,) = generate(cpu_llm, "a", constrained({"regex": "zq"}, detokenize=False))
    assert tiny.tokenizer.decode(output.outputs[0].token_ids) == "zq"
    with (
        open_engine(tiny.path, skip_tokenizer_init=True) as llm,
        pytest.raises(RequestError, match="structured_outputs need a tokenizer"),
    ):
        generate(llm, [[5]], constrained({"regex": "a"}))


@pytest.mark.gpu
def test_masking_neither_compiles_nor_waits(tiny):
    with open_engine(tiny.path, device="cuda") as llm, neither_compiling_nor_waiting():
        assert np.unique(answers(llm, {"choice": ["yes", "no"]})).tolist() == ["no", "yes"]
