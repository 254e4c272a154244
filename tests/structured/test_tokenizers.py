"""Grammars over real vocabularies, as GGUF files hold them, and over a real model."""

import json
import random

import jsonschema
import pytest

from engine import LLM, SamplingParams, StructuredOutputsParams
from engine.api.grammar.compiler import Compiler
from engine.api.grammar.guide import Guide
from engine.api.grammar.params import write_grammars
from engine.api.text.codec import Codec
from tests.gguf_files.tokenizer_oracle import load_real
from tests.structured.schemas import SCHEMAS
from tests.support.tokenizers import byte_fallback_tokenizer


def validate(text, schema):
    jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("name", ["byte fallback", "llama-spm", "qwen2"])
def test_any_path_through_the_masks_decodes_to_a_valid_answer(name):
    tokenizer = byte_fallback_tokenizer() if name == "byte fallback" else load_real(name)[1]
    codec, rng = Codec(tokenizer), random.Random(0)
    # Models pad their vocabularies.
    compiler = Compiler(codec, len(tokenizer) + 37, frozenset({tokenizer.eos_token_id}), None)
    for schema in [*SCHEMAS.values()] * 3:
        guide, token_ids = (
            Guide(compiler.compile(write_grammars(StructuredOutputsParams(json=schema))), None),
            [],
        )
        while not guide.is_complete:
            allowed = guide.list_allowed()
            assert allowed[-1] < len(tokenizer)
            assert codec.special_ids.isdisjoint(allowed)
            token_ids.append(rng.choice(allowed))
            guide.advance(token_ids[-1])
        validate(codec.decode(token_ids), schema)


@pytest.mark.hub
def test_smollm2_gives_200_valid_answers_of_200():
    chats = [[{"role": "user", "content": f"Make up an example of a {name}, in JSON."}] for name in SCHEMAS]
    params = [
        SamplingParams(n=40, temperature=1, seed=0, max_tokens=None, structured_outputs={"json": schema})
        for schema in SCHEMAS.values()
    ]
    with LLM("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu") as llm:
        outputs = llm.chat(chats, params, use_tqdm=False)
    answers = [
        (each.text, schema)
        for output, schema in zip(outputs, SCHEMAS.values(), strict=True)
        for each in output.outputs
    ]
    for text, schema in answers:
        validate(text, schema)
    assert len(answers) == 200
    assert len({text for text, _ in answers}) > 100
