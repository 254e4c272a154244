"""However a reply is cut into tokens, and those into chunks, a stream adds up to the whole reply.

Everything from a completion's tokens to the bytes on the wire is real. Only the model is left out.
"""

import asyncio
import json
import re
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from engine.server.bodies import ChatBody
from engine.server.messages.reply import MessagesReply
from engine.server.messages.request import MessagesBody
from engine.server.responses.reply import ResponsesReply
from engine.server.responses.request import ResponsesBody
from engine.server.routes.chat import _ChatReply
from tests.agents.families import FAMILIES
from tests.agents.stage import CONTEXT, staged_family
from tests.agents.talks import SCHEMA
from tests.support.tiny import TinyModel
from tests.support.tokenizers import END_OF_TURN, SPECIALS

LONGEST_TOKEN, VOCAB_SIZE = 5, 4096
HELLO, TEXTS = [{"role": "user", "content": "Hi"}], ["\n", " ", "So é😀", "{", "<", "STOP"]
ALPHABET = bytes_to_unicode()


def fragments_of(family):
    """Whole parts of a reply, and broken ones."""
    calls, markers = family.calls, [*family.special, *family.added]
    return [*filter(None, [family.thinking, calls, calls[:40], calls[40:], calls[:-3]]), *TEXTS, *markers]


def spell(data):
    return "".join(map(ALPHABET.get, data))


@pytest.fixture(scope="module", params=["own", "qwen3.5", "llama3.1", "mistral-nemo", "devstral", "gemma4"])
def setting(request, tmp_path_factory):
    """Its tokens straddle the markers' edges, and split characters."""
    family, folder = FAMILIES[request.param], tmp_path_factory.mktemp("cuts")
    texts = [(first + second).encode() for first in fragments_of(family) for second in fragments_of(family)]
    spans = {text[at : at + n] for text in texts for at in range(len(text)) for n in range(LONGEST_TOKEN + 1)}
    pieces = dict.fromkeys([*SPECIALS, *ALPHABET.values(), *map(spell, sorted(spans - {b""}))])
    backend = Tokenizer(models.BPE({piece: id_ for id_, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIALS)
    base = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    model = TinyModel(folder / "model", vocab_size=VOCAB_SIZE, max_position_embeddings=CONTEXT)
    with staged_family(family, model, folder, family.make_tokenizer(base)) as stage:
        yield family, stage.service, stage.tokenizer.get_vocab()


def cut_into_tokens(text, family, vocabulary, rng):
    token_ids = []
    for piece in re.split(f"({'|'.join(map(re.escape, [*family.special, SPECIALS[0]]))})", text):
        if piece in family.special:
            token_ids.append(vocabulary[piece])
            continue
        left = spell(piece.encode())
        while left:
            known = [n for n in range(1, LONGEST_TOKEN + 1) if left[:n] in vocabulary]
            token_ids.append(vocabulary[left[: (length := rng.choice(known))]])
            left = left[length:]
    return [*token_ids, END_OF_TURN]


def make_reply(api, service, **fields):
    function = {"name": "weather", "parameters": SCHEMA}
    if api == "chat":
        tools = [{"type": "function", "function": function}]
        return _ChatReply(service, ChatBody(messages=HELLO, tools=tools, reasoning_effort="low", **fields))
    if api == "responses":
        tools, reasoning = [{"type": "function", **function}], {"effort": "low"}
        return ResponsesReply(service, ResponsesBody(input=HELLO, tools=tools, reasoning=reasoning, **fields))
    tools, thinking = [{"name": "weather", "input_schema": SCHEMA}], {"type": "adaptive"}
    return MessagesReply(service, MessagesBody(messages=HELLO, tools=tools, thinking=thinking, **fields))


def write(reply, token_ids, rng):
    """What the client would get, without what is random or counts tokens."""
    prompts, reply.id = asyncio.run(reply.make_prompts()), "id"
    admission = reply.service.llm._front.admission
    (request,) = admission.admit(prompts, reply.params, default_kind=reply.params.output_kind)
    (choice,), written = request.choices, reply.write_opening()
    for token_id in token_ids:
        choice.token_ids.append(token_id)
        choice.take_token()
        if choice.finish_reason:
            break
        if reply.is_streamed and rng.random() < 0.8:
            written += reply.write_delta(request.take_output())
    if reply.is_streamed:
        written += reply.write_delta(request.take_output()) + reply.write_ending()
        lines = re.findall(rb"^data: ({.*)$", written, re.MULTILINE)
    else:
        lines = [reply.write_whole([request.take_output()])]
    varying = {"id", "call_id", "item_id", "created", "created_at", "usage"}
    return [json.loads(line, object_hook=lambda o: {k: o[k] for k in o.keys() - varying}) for line in lines]


def add_up_chat(chunks):
    message = chunks[0]["choices"][0]["delta"]
    for (choice,) in (chunk["choices"] for chunk in chunks[1:]):
        for name in choice["delta"].keys() & {"content", "reasoning"}:
            message[name] = (message.get(name) or "") + choice["delta"][name]
        for call in choice["delta"].get("tool_calls", ()):
            assert call.pop("index") == len(message.setdefault("tool_calls", []))
            message["tool_calls"].append(call)
    del choice["delta"]
    return chunks[-1] | {"object": "chat.completion", "choices": [choice | {"message": message}]}


def add_up_responses(events):
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    items = []
    for event in events[2:-1]:
        if (kind := event["type"].removeprefix("response.")) == "output_item.added":
            items.append(event["item"])
        assert event["output_index"] == len(items) - 1
        if kind == "content_part.added":
            items[-1]["content"].append(event["part"])
        elif kind == "function_call_arguments.delta":
            items[-1]["arguments"] += event["delta"]
        elif kind.endswith(".delta"):
            items[-1]["content"][-1]["text"] += event["delta"]
        elif kind == "output_item.done":
            items[-1]["status"] = "completed"
            assert event["item"] == items[-1]
    assert events[-1]["response"]["output"] == items
    return events[-1]["response"]


def add_up_messages(events):
    message = events[0]["message"] | events[-2]["delta"]
    blocks = message["content"]
    for before, event in pairwise(events[:-2]):
        if event["type"] == "content_block_start":
            assert before["type"] in ("message_start", "content_block_stop")
            blocks.append(event["content_block"])
        assert event["index"] == len(blocks) - 1
        for name, text in event.get("delta", {}).items():
            if name != "type":
                blocks[-1] |= (
                    {"input": json.loads(text)} if name == "partial_json" else {name: blocks[-1][name] + text}
                )
    return message


ADD_UP = {"chat": add_up_chat, "responses": add_up_responses, "messages": add_up_messages}


@settings(max_examples=60)
@given(st.data(), st.randoms(use_true_random=True), st.sampled_from([None, "STOP"]))
def test_a_stream_adds_up_to_the_whole_reply(setting, data, rng, stop):
    family, service, vocabulary = setting
    opening = data.draw(st.sampled_from([family.thinking, ""]))
    text = opening + "".join(data.draw(st.lists(st.sampled_from(fragments_of(family)), max_size=5)))
    for api, add_up in ADD_UP.items():
        (whole,), events = (
            write(
                make_reply(api, service, stream=stream, stop=stop),
                cut_into_tokens(text, family, vocabulary, rng),
                rng,
            )
            for stream in (False, True)
        )
        assert add_up(events) == whole
