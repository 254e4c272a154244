"""The routes of one real server, through OpenAI's own client wherever that can say it."""

import json
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

import engine
from engine import RequestError, SamplingParams
from engine.cli.main import main
from engine.server.guards import MAX_NESTING, MAX_PARTS
from engine.server.reply import KEEP_ALIVE_SECONDS
from tests.lora.helpers import tuned
from tests.support.reference import FLOAT32_TOLERANCE, reference_logits
from tests.support.server import Server, read_answer, wait_until
from tests.support.tiny import OPTIONS, VOCAB_SIZE, generate, open_engine, random_prompts

KEY, CONTEXT, QUEUE, BODY_BYTES = "sk-right", 256, 64, 2**20
OFFLOADED_BYTES = 400_000
HELLO = [{"role": "user", "content": "the quick brown fox"}]
ENDLESS = {"ignore_eos": True}
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return [tuned(folder / name, tiny.model, seed) for seed, name in enumerate(("first", "second"))]


@pytest.fixture(scope="module")
def server(tiny, adapters, device, tmp_path_factory):
    options = {
        "device": device,
        "served_model_name": ["tiny", "org/alias"],
        "api_key": KEY,
        "lora_modules": [f"{each.folder.name}={each.folder}" for each in adapters],
        "lora_dir": adapters[0].folder.parent,
        "default_chat_template_kwargs": {"note": "noted "},
        "reasoning_parser": "qwen3",
        "max_num_queued_reqs": QUEUE,
        "max_body_size": BODY_BYTES,
        "cpu_offload_gb": OFFLOADED_BYTES / 2**30,
    }
    with Server(tiny.path, tmp_path_factory.mktemp("server"), **OPTIONS | options) as server:
        yield server.wait_ready()
        assert "quick brown" not in server.log
        assert "Traceback" not in server.log
        assert server.health()["restarts"] == 0


@pytest.fixture
def client(server):
    yield server.client
    (server.orders / "pace").unlink(missing_ok=True)
    server.wait_for_load(running=0)


def complete(client, prompt="the dog", model="tiny", extra=(), **arguments):
    arguments = {"temperature": 0, "extra_body": ENDLESS | dict(extra)} | arguments
    return client.completions.create(model=model, prompt=prompt, **arguments)


def chat(client, messages=HELLO, extra=(), **arguments):
    arguments = {"temperature": 0, "max_tokens": 9, "extra_body": ENDLESS | dict(extra)} | arguments
    return client.chat.completions.create(model="tiny", messages=messages, **arguments)


def joined(chunks):
    """A stream of completions as the choices of a whole answer."""
    choices = {}
    for choice in (choice.model_dump() for chunk in chunks for choice in chunk.choices):
        if (whole := choices.setdefault(choice["index"], choice)) is not choice:
            assert whole["finish_reason"] is None
            whole |= {name: choice[name] for name in ("finish_reason", "stop_reason")}
            whole["text"] += choice["text"]
            for name, values in (choice["logprobs"] or {}).items():
                whole["logprobs"][name] += values
    return [choices[index] for index in sorted(choices)]


def assert_scores_like(model, client, name):
    (prompt,) = random_prompts(37)
    (choice,) = complete(client, prompt, name, echo=True, logprobs=0, max_tokens=0).choices
    expected = reference_logits(model, prompt).log_softmax(1)[range(36), prompt[1:]]
    assert (torch.tensor(choice.logprobs.token_logprobs[1:]) - expected).abs().max() < FLOAT32_TOLERANCE


def test_completions_are_those_of_python(client, llm):
    prompts, shared = (
        ["the dog", "a model reads 日本語"],
        {"n": 3, "seed": 5, "temperature": 0.9, "stop": ["o", "e q"]},
    )
    answer = complete(client, prompts, **shared, max_tokens=30, extra={"top_k": 40, "no_such_field": [1]})
    outputs = generate(llm, prompts, SamplingParams(**shared, **ENDLESS, max_tokens=30, top_k=40))
    expected = [each for output in outputs for each in output.outputs]
    assert [(each.index, each.text, each.finish_reason, each.stop_reason) for each in answer.choices] == [
        (index, each.text, each.finish_reason, each.stop_reason) for index, each in enumerate(expected)
    ]
    assert answer.usage.prompt_tokens == sum(len(output.prompt_token_ids) for output in outputs)
    assert answer.usage.completion_tokens == sum(len(each.token_ids) for each in expected)


@pytest.mark.parametrize("prompt", [["the dog", "a 😀"], random_prompts(3, 170), random_prompts(9)[0]])
def test_a_stream_adds_up_to_the_whole_answer(prompt, client):
    arguments = {"n": 2, "seed": 1, "temperature": 1, "echo": True, "logprobs": 2, "stop": "zz"}
    whole = [choice.model_dump() for choice in complete(client, prompt, **arguments).choices]
    for choice, expected in zip(
        joined(complete(client, prompt, **arguments, stream=True)), whole, strict=True
    ):
        for each in choice, expected:
            each["logprobs"]["top_logprobs"] = [top and set(top) for top in each["logprobs"]["top_logprobs"]]
        expected["logprobs"]["token_logprobs"] = pytest.approx(
            expected["logprobs"]["token_logprobs"], abs=1e-4
        )
        assert choice == expected


def test_echoed_logprobs_are_the_models_and_the_best_of_lookalikes_stays(client, tiny):
    (prompt,) = random_prompts(40)
    (choice,) = complete(client, prompt, echo=True, logprobs=VOCAB_SIZE, max_tokens=1).choices
    expected = reference_logits(tiny.model, prompt).log_softmax(1)
    assert choice.text.startswith(tiny.tokenizer.decode(prompt))
    assert (choice.logprobs.token_logprobs[0], choice.logprobs.top_logprobs[0]) == (None, None)
    assert choice.logprobs.token_logprobs[-1] == max(choice.logprobs.top_logprobs[-1].values())
    broken = [id_ for id_ in range(len(tiny.tokenizer)) if tiny.tokenizer.decode([id_]) == "�"]
    for top, row in zip(choice.logprobs.top_logprobs[1:], expected, strict=True):
        assert top["�"] == pytest.approx(row[broken].max().item(), abs=FLOAT32_TOLERANCE)
    assert_scores_like(tiny.model, client, "org/alias")


def test_offsets_point_into_the_text_and_an_end_of_sequence_has_its_logprob(client):
    forced = {"allowed_token_ids": [1], "ignore_eos": False}
    (choice,) = complete(client, "the é<|end|> dog", echo=True, logprobs=1, extra=forced).choices
    tokens, offsets = choice.logprobs.tokens, choice.logprobs.text_offset
    assert (choice.text, choice.finish_reason) == ("the é<|end|> dog", "stop")
    assert (tokens[0], tokens[-1], offsets[-1]) == ("<s>", "</s>", len(choice.text))
    assert choice.logprobs.token_logprobs[-1] < 0
    for token, offset in zip(tokens[1:-1], offsets[1:-1], strict=True):
        assert choice.text.startswith("é" if token == "�" else token, offset)


def test_chat_is_the_template_and_the_model(client, tiny):
    messages = [{"role": "developer", "content": [{"type": "text", "text": "be brief"}]}, *HELLO]
    answer = chat(client, messages, logprobs=True, top_logprobs=3, extra={"return_token_ids": True})
    prompt = tiny.tokenizer.apply_chat_template(
        [{"role": "system", "content": "be brief"}, *HELLO], add_generation_prompt=True, note="noted "
    )["input_ids"]
    (choice,) = answer.choices
    assert (answer.prompt_token_ids, answer.usage.total_tokens) == (prompt, len(prompt) + 9)
    expected = reference_logits(tiny.model, prompt + choice.token_ids).log_softmax(1)[len(prompt) - 1 : -1]
    assert choice.token_ids == expected.argmax(1).tolist()
    found = torch.tensor([[top.logprob for top in entry.top_logprobs] for entry in choice.logprobs.content])
    assert (found - expected.topk(3).values).abs().max() < FLOAT32_TOLERANCE
    assert choice.message.content == tiny.tokenizer.decode(choice.token_ids, skip_special_tokens=True)


def test_the_bytes_of_logprobs_spell_characters_that_tokens_split(client, tiny):
    halves = tiny.tokenizer.encode("é", add_special_tokens=False)
    (choice,) = chat(
        client, logprobs=True, temperature=5, max_tokens=20, seed=0, extra={"allowed_token_ids": halves}
    ).choices
    spelled = bytes(byte for entry in choice.logprobs.content for byte in entry.bytes)
    assert spelled.decode(errors="replace") == choice.message.content
    assert "é" in choice.message.content
    assert [entry.top_logprobs for entry in choice.logprobs.content] == [[]] * 20


def test_the_clients_streaming_helper_rebuilds_a_chat(client):
    arguments = {"n": 2, "seed": 3, "temperature": 1, "max_completion_tokens": 12, "max_tokens": None}
    with client.chat.completions.stream(
        model="tiny", messages=HELLO, extra_body=ENDLESS, **arguments
    ) as stream:
        stream.until_done()
    rebuilt, whole = stream.current_completion_snapshot.choices, chat(client, **arguments).choices
    assert [(each.message.role, each.message.content, each.finish_reason) for each in rebuilt] == [
        ("assistant", each.message.content, "length") for each in whole
    ]


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
def test_each_choice_finishes_once_then_comes_the_usage_then_the_end(path, server):
    body = {"prompt": "the", "messages": HELLO, "n": 2, "max_tokens": 5, "stream": True, **ENDLESS}
    answer = server.call(path, body | {"stream_options": {"include_usage": True}})
    *chunks, last = answer.events
    assert answer.headers["content-type"].startswith("text/event-stream")
    assert sorted(c["index"] for chunk in chunks for c in chunk["choices"] if c["finish_reason"]) == [0, 1]
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 10)
    assert len({chunk["id"] for chunk in answer.events}) == 1
    assert all(chunk["usage"] is None for chunk in chunks)
    assert not any("usage" in chunk for chunk in server.call(path, body).events)


@both_ways
def test_thinking_that_the_prompt_has_opened_comes_as_reasoning(stream, client):
    begun = [*HELLO, {"role": "assistant", "content": "<think>\nLet me"}]
    answer = chat(client, begun, stream=stream, extra={"continue_final_message": True})
    messages = [chunk.choices[0].delta for chunk in answer] if stream else [answer.choices[0].message]
    assert "".join(getattr(message, "reasoning", "") for message in messages)
    assert not any(message.content for message in messages)


def test_usage_counts_cached_tokens_and_a_salt_keeps_them_apart(client):
    (prompt,) = random_prompts(70, seed=99)
    usages = [complete(client, prompt, extra={"cache_salt": salt}).usage for salt in (None, None, "mine")]
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 64, 0]


def test_lengths(client):
    (prompt,) = random_prompts(CONTEXT - 30)
    lengths = [{}, {"max_tokens": None}, {"max_tokens": 10**30}]
    assert [complete(client, prompt, **each).usage.completion_tokens for each in lengths] == [16, 30, 30]
    assert chat(client, max_tokens=None).usage.total_tokens == CONTEXT
    for extra, kept in [
        ({"truncate_prompt_tokens": 5}, (prompt * 2)[-5:]),
        ({"truncate_prompt_tokens": -1, "truncation_side": "right"}, (prompt * 2)[: CONTEXT - 16]),
    ]:
        assert (
            complete(client, prompt * 2, extra=extra | {"return_token_ids": True}).choices[0].prompt_token_ids
            == kept
        )
    long = [{"role": "user", "content": "z" * 50_000}]
    assert chat(client, long, extra={"truncate_prompt_tokens": 20}).usage.prompt_tokens == 20
    roomy = {"truncate_prompt_tokens": 100, "echo": True}
    assert complete(client, extra=roomy).choices == complete(client, echo=True).choices
    with_bos, without = (complete(client, extra={"add_special_tokens": each}).usage for each in (True, False))
    assert with_bos.prompt_tokens == without.prompt_tokens + 1


@both_ways
def test_an_overlong_prompt_is_the_clients_400(stream, client):
    for call in (
        lambda: complete(client, ["the", "dog " * 300], stream=stream),
        lambda: chat(client, [{"role": "user", "content": "z" * 500_000}], stream=stream),
    ):
        with pytest.raises(openai.BadRequestError) as caught:
            call()
        assert caught.value.body["message"].startswith(f"This model's maximum context length is {CONTEXT}")


@pytest.mark.parametrize(
    "values",
    [
        {"temperature": float("nan")},
        {"temperature": float("inf")},
        {"top_k": 1.5},
        {"seed": 2**64},
        {"n": 0},
        {"structured_outputs": {"regex": 5}},
    ],
    ids=str,
)
def test_bad_parameters_are_refused_in_pythons_words(values, server):
    with pytest.raises(RequestError) as caught:
        SamplingParams(**values)
    answer = server.call("/v1/completions", {"prompt": "a", "stream": True, **values})
    assert answer.json == {
        "error": {
            "message": str(caught.value),
            "type": "BadRequestError",
            "param": next(iter(values)),
            "code": "400",
        }
    }


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
TOOL = {"type": "function", "function": {"name": "f"}}


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"prompt": ""}, 400, "The prompt is empty"),
        ({"prompt": []}, 400, "prompt: should be a string"),
        ({"prompt": [1, "a"]}, 400, "prompt: should be a string"),
        ({"prompt": [2**70]}, 400, "the model's run from 0"),
        ({"prompt": "a", "model": "x\n"}, 404, "'x\\n' does not exist. This server has 'tiny'"),
        ({"prompt": "a", "n": 1025}, 400, "at most 1024"),
        ({"prompt": ["a"] * 33, "n": 2}, 400, f"the limit is {QUEUE}"),
        ({"prompt": "a", "stop": ["a"] * 65}, 400, "the limit is 64"),
        ({"prompt": "a", "stop": "a" * 1025}, 400, "1024 characters"),
        ({"prompt": "a", "cache_salt": "a" * 1025}, 400, "cache_salt: String should have at most 1024"),
        ({"prompt": "a", "stop_token_ids": [5] * 4097}, 400, "the limit is 4,096"),
        ({"prompt": [5] * 250, "n": 60, "prompt_logprobs": 20}, 400, "Score it with n=1"),
        ({"prompt": "", "truncate_prompt_tokens": 5}, 400, "The prompt is empty"),
        ({"prompt": "a", "suffix": "b"}, 400, "suffix is not supported"),
        ({"prompt": "a", "best_of": 3}, 400, "best_of is not supported"),
        ({"prompt": "a", "max_tokens": 0}, 400, "max_tokens: should be"),
        ({"messages": []}, 400, "at least one message"),
        ({"messages": IMAGE}, 400, "'image_url' is not supported"),
        ({"messages": [{"role": "bad", "content": ""}]}, 400, "no such role"),
        ({"messages": [HELLO[0] | {"images": ["AAAA"]}]}, 400, "images are not supported"),
        ({"messages": HELLO, "tools": [TOOL]}, 400, "Start the server with --tool-call-parser"),
        ({"messages": HELLO, "response_format": {"type": "yaml"}}, 400, "response_format.type: should be"),
        ({"messages": HELLO, "prompt_logprobs": 0}, 400, "no place for prompt_logprobs"),
        ({"messages": HELLO, "top_logprobs": 2}, 400, "needs logprobs"),
        ({"messages": HELLO, "chat_template": "{{ 1 }}"}, 400, "cannot bring a chat_template"),
        ({"messages": HELLO, "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, 400, "cannot bring"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_refusals_name_their_cause_before_any_event(fields, status, words, server):
    path = "/v1/chat/completions" if "messages" in fields else "/v1/completions"
    answer = server.call(path, fields | {"stream": True})
    assert (answer.status, answer.json["error"]["code"]) == (status, str(status))
    assert words in answer.json["error"]["message"]


def test_what_front_ends_send_by_default_is_taken(client):
    empty = {
        "stop": [""],
        "tools": [],
        "tool_choice": "auto",
        "response_format": {"type": "text"},
        "seed": -1,
    }
    assert chat(client, extra=empty | {"top_k": None, "user": "me"}).choices == chat(client).choices


@both_ways
def test_a_completion_that_cannot_go_on_is_an_error_to_the_client(stream, client, tiny):
    (only,) = tiny.tokenizer.encode("z", add_special_tokens=False)
    with pytest.raises(openai.APIError, match="ruled out every allowed token"):
        list(complete(client, stream=stream, extra={"allowed_token_ids": [only], "bad_words": ["zz"]}))


def test_bodies(server):
    def status_of(body, **headers):
        answer = server.call("/v1/completions", body, headers)
        return (
            answer.status if answer.status == 200 else (answer.status, answer.json["error"]["message"][:26])
        )

    def nested(depth):
        return b'{"prompt": "a", "x": %b}' % (b"[" * (depth - 1) + b"]" * (depth - 1))

    assert status_of(b'\xef\xbb\xbf{"prompt":\r\n"a"}', **{"Content-Type": "text/plain"}) == 200
    assert status_of(nested(MAX_NESTING)) == 200
    assert (
        status_of(nested(MAX_NESTING + 2)) == status_of(nested(10**5)) == (400, "The body is nested more th")
    )
    for broken in (b"{", b'{"prompt": "\xff"}', b'{"prompt": "\\ud83d"}'):
        assert status_of(broken) == (400, "The body is not valid JSON")
    # Beside the lists there are six parts. What stands in a string does not count.
    crowded = b'{"prompt": "a", "x\\\\": ["\\"%b"%b]}'
    assert status_of(crowded % (b"[{" * 999, b",[]" * (MAX_PARTS - 6))) == 200
    assert status_of(crowded % (b"", b",[]" * (MAX_PARTS - 5))) == (400, "The body has more than 262")
    assert status_of(b"") == status_of(b"[]") == (400, "The body should be a JSON ")
    # One is refused by its header alone, and one that states no length as it passes the limit.
    assert status_of(b"", **{"Content-Length": str(10**12)})[0] == 413
    assert status_of(iter([b" " * BODY_BYTES, b" "]))[0] == 413


def test_a_wrong_base_url_gets_a_hint(server):
    answer = server.call("/chat/completions", {})
    assert answer.status == 404 and "base URL ends in /v1" in answer.json["error"]["message"]


def test_the_key_covers_every_route_but_the_probes(server):
    paths = {*server.call("/openapi.json").json["paths"], "/openapi.json", "/nowhere", "/health/", "//health"}
    assert {"/version", "/tokenize", "/v1/load_lora_adapter"} < paths
    for path in paths:
        for header in ("", "Bearer", f"Bearer {KEY}x", f"Basic {KEY}", "Bearer é"):
            expected = 200 if path in ("/health", "/metrics") else 401
            assert server.call(path, headers={"Authorization": header}).status == expected
    assert server.call("/version", headers={"Authorization": f"bearer {KEY}"}).json == {
        "version": engine.__version__
    }
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="sk-wrong").models.list()


def test_a_browser_may_ask_first_without_the_key(server):
    headers = {"Origin": "https://chat.example", "Access-Control-Request-Method": "POST", "Authorization": ""}
    answer = server.call("/v1/completions", headers=headers, method="OPTIONS")
    assert (answer.status, answer.headers["access-control-allow-origin"]) == (200, "https://chat.example")


def test_the_tokenizer(server, tiny):
    text = "the 日本語<|end|>"
    answer = server.call("/tokenize", {"prompt": text, "return_token_strs": True}).json
    assert answer["tokens"] == tiny.tokenizer.encode(text)
    assert (answer["count"], answer["max_model_len"], answer["token_strs"][0]) == (
        len(answer["tokens"]),
        CONTEXT,
        "<s>",
    )
    assert server.call("/detokenize", {"tokens": answer["tokens"]}).json == {"prompt": f"<s>{text}"}
    assert (
        server.call("/tokenize", {"messages": HELLO}).json["count"] == chat(server.client).usage.prompt_tokens
    )
    assert server.call("/tokenizer_info").json["eos_token"] == "</s>"
    assert [server.call(*call).status for call in (("/tokenize", {}), ("/detokenize", {"tokens": [-1]}))] == [
        400
    ] * 2


def test_adapters_are_listed_and_chosen_by_model(client, adapters):
    cards = {card.id: card.parent for card in client.models.list()}
    assert cards == {"tiny": None, "org/alias": None, "first": "tiny", "second": "tiny"}
    assert client.models.retrieve("org/alias").max_model_len == CONTEXT
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda each: assert_scores_like(each.model, client, each.folder.name), adapters * 2))


def test_an_adapter_is_loaded_replaced_and_unloaded(server, client, adapters):
    def load(**fields):
        return server.call("/v1/load_lora_adapter", {"lora_name": "new", "lora_path": "new"} | fields)

    first, second = adapters
    folder = shutil.copytree(first.folder, first.folder.parent / "new")
    assert load().status == 200
    assert_scores_like(first.model, client, "new")
    expected = complete(client, model="first", max_tokens=60).choices[0].text

    server.order("pace", 0.01)
    chunks = [next(under_way := complete(client, model="new", max_tokens=60, stream=True))]
    shutil.copytree(second.folder, folder, dirs_exist_ok=True)
    assert "load_inplace" in load().text
    assert load(load_inplace=True, lora_path=str(folder)).status == 200
    assert_scores_like(second.model, client, "new")
    assert joined([*chunks, *under_way])[0]["text"] == expected

    shutil.copytree(folder, broken := folder.with_name("broken"))
    (broken / "adapter_model.safetensors").write_bytes(b"short")
    assert load(load_inplace=True, lora_path="broken").status == load(lora_name="tiny").status == 400
    assert_scores_like(second.model, client, "new")
    assert [server.call("/v1/unload_lora_adapter", {"lora_name": "new"}).status for _ in range(2)] == [
        200,
        404,
    ]
    with pytest.raises(openai.NotFoundError):
        complete(client, model="new")


def test_adapters_load_only_from_the_folder(server, adapters):
    folder = adapters[0].folder.parent
    outside = shutil.copytree(adapters[0].folder, folder.with_name(f"{folder.name}-outside"))
    (folder / "link").symlink_to(outside)
    for path in (str(outside), f"../{outside.name}", "link", "owner/on-the-hub", "a\0", "a" * 4000):
        answer = server.call("/v1/load_lora_adapter", {"lora_name": "out", "lora_path": path})
        assert (answer.status, answer.json["error"]["param"]) == (404, "lora_path")


def test_two_requests_with_one_id_both_complete(client):
    with ThreadPoolExecutor() as pool:
        answers = list(
            pool.map(lambda _: complete(client, max_tokens=50, extra={"request_id": "same"}), "ab")
        )
    assert [(each.id, each.usage.completion_tokens) for each in answers] == [("cmpl-same", 50)] * 2


@both_ways
def test_clients_that_vanish_give_back_every_block_and_slot(stream, server, client):
    def send(model, length, **fields):
        body = {"model": model, "prompt": random_prompts(length, seed=time.time())[0], "max_tokens": None}
        return server.send("/v1/completions", body | ENDLESS | {"stream": stream} | fields)

    before = server.metrics()
    server.order("pace", 0.2)
    decoding = send("first", 5)
    server.wait_for_load(running=1)
    # There is one slot, and the long prompt takes two steps.
    queued, prefilling = send("second", 5), send("tiny", 200)
    server.wait_for_load(running=2, waiting=1)
    for connection in (prefilling, queued, decoding):
        connection.close()
    server.wait_for_load(running=0)
    after = server.metrics()
    assert after["finished:abort"] - before["finished:abort"] == 3
    assert complete(client, model="second", max_tokens=1).usage.completion_tokens == 1


def test_a_full_queue_is_a_429_and_a_quiet_stream_gets_comments(server, client):
    server.order("pace", KEEP_ALIVE_SECONDS + 0.5)
    crowd = server.send("/v1/completions", {"prompt": "a", "n": QUEUE, "max_tokens": 1, "stream": True})
    server.wait_for_load(running=OPTIONS["max_num_seqs"], waiting=QUEUE - OPTIONS["max_num_seqs"])
    with pytest.raises(openai.RateLimitError) as caught:
        complete(client)
    assert caught.value.response.headers["retry-after"] == "1"
    time.sleep(1)
    server.order("pace", 0)
    answer = read_answer(crowd)
    assert answer.text.startswith(": keep-alive\n\n")
    assert len(answer.events) == QUEUE
    assert complete(client).choices


def test_a_client_that_does_not_read_holds_up_nobody_and_loses_nothing(server, client):
    """Its answer, of some 20 MB, is far more than the sockets hold."""
    body = {"prompt": "a", "n": 8, "max_tokens": 240, "logprobs": 300, "return_tokens_as_token_ids": True}
    server.order("pace", 0.01)
    stalled = server.send("/v1/completions", body | ENDLESS | {"stream": True})
    stalled.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**18)
    server.wait_for_load(running=8)
    assert complete(client).choices
    server.wait_for_load(running=0)
    choices = [choice for event in read_answer(stalled).events for choice in event["choices"]]
    assert sum(len(choice["logprobs"]["tokens"]) for choice in choices) == 8 * 240


def test_it_offloads_what_python_does_and_counts_the_bytes(server, client, tiny, device):
    with open_engine(tiny.path, device=device, cpu_offload_gb=OFFLOADED_BYTES / 2**30) as llm:
        plan = llm.plan
    assert plan.offloaded_bytes == pytest.approx(OFFLOADED_BYTES, rel=0.2)
    assert all(line in server.log for line in str(plan).splitlines() if line.startswith("  on "))
    complete(client)
    # The start-up's own steps come on top.
    least = server.health()["steps"] * plan.host_weights.step_link_bytes
    wait_until(lambda: server.metrics()["engine:streamed_bytes_total"] >= least > 0, seconds=10)


def test_metrics_count_what_happened(server, client):
    before, (prompt,) = server.metrics(), random_prompts(40, seed=77)
    for _ in range(2):
        complete(client, prompt, n=2, temperature=1, max_tokens=7)
    growth = {
        name.removeprefix("vllm:"): value - before.get(name, 0) for name, value in server.metrics().items()
    }
    expected = {
        "prompt_tokens_total": 80,
        "prefix_cache_queries_total": 80,
        "prefix_cache_hits_total": 32,
        "generation_tokens_total": 28,
        "request_success_total": 4,
        "num_preemptions_total": 0,
        "engine:worker_restarts_total": 0,
        "time_to_first_token_seconds_count": 4,
        "inter_token_latency_seconds_count": 24,
        "e2e_request_latency_seconds_count": 4,
        "request_queue_time_seconds_count": 4,
    }
    assert {name: growth[name] for name in expected} == expected
    parts = growth["time_to_first_token_seconds_sum"] + growth["inter_token_latency_seconds_sum"]
    assert parts == pytest.approx(growth["e2e_request_latency_seconds_sum"], abs=0.02)


@pytest.mark.parametrize("endpoint", ["/v1/completions", "/v1/chat/completions"])
def test_the_benchmark_counts_what_the_server_does(endpoint, server, capsys):
    sizes = [
        "--num-prompts",
        "9",
        "--num-warmups",
        "0",
        "--random-input-len",
        "4",
        "--random-output-len",
        "6",
    ]
    flags = ["--base-url", f"{server.url}/v1", "--endpoint", endpoint, "--max-concurrency", "4", *sizes]
    before = server.metrics()["vllm:prompt_tokens_total"]
    assert main(["bench", "serve", *flags, "--api-key", KEY, "--request-rate", "200"]) == 0
    report = json.loads(printed := capsys.readouterr().out)
    assert (report["completed"], report["output_tokens"], KEY in printed) == (9, 54, False)
    assert report["prompt_tokens"] == server.metrics()["vllm:prompt_tokens_total"] - before
    assert 0 < report["latency_ms"]["first_token"]["p50"] <= report["latency_ms"]["request"]["p99"]
    assert main(["bench", "serve", *flags, "--model", "tiny"]) == 1
    assert "9 failed: 'Status 401" in capsys.readouterr().err.replace('"', "'")


def test_schemathesis_finds_no_server_error(server, tmp_path):
    pytest.importorskip("schemathesis")
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
    command += ["--header", f"Authorization: Bearer {KEY}", "--checks", "not_a_server_error", "--seed", "1"]
    command += [
        "--phases",
        "examples,coverage,fuzzing",
        "--max-examples",
        "40",
        "--suppress-health-check",
        "all",
    ]
    before = server.metrics()["vllm:generation_tokens_total"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert server.metrics()["vllm:generation_tokens_total"] > before, "no request got as far as the model"
