import json
import os
import shutil
import signal
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from engine import EngineError, RequestError, RequestOutputKind, SamplingParams
from tests.support.reference import assert_idle, assert_matches, scheduler_of
from tests.support.tiny import generate, open_engine, random_prompts, scored, tokens_of
from tests.support.tokenizers import BOS, END_OF_TURN, EOS

TEXTS = ["the quick fox", "a model reads its"]
SEEDED = {"seed": 1, "max_tokens": 30, "ignore_eos": True}


def complete(llm, **params):
    return generate(llm, TEXTS[0], SamplingParams(**params))[0].outputs[0]


def test_prompts_come_in_many_forms(cpu_llm, tiny):
    ids = [tiny.tokenizer.encode(text) for text in TEXTS]
    expected = generate(cpu_llm, TEXTS, scored())
    assert [(output.prompt, output.prompt_token_ids) for output in expected] == list(
        zip(TEXTS, ids, strict=True)
    )
    for batch in (
        tuple(TEXTS),
        iter(TEXTS),
        np.array(TEXTS),
        pd.Series(TEXTS, index=[7, 3]),
        [{"prompt": TEXTS[0]}, {"prompt_token_ids": np.array(ids[1])}],
        ids,
    ):
        assert tokens_of(generate(cpu_llm, batch, scored())) == tokens_of(expected)
    for single in (TEXTS[0], {"prompt": TEXTS[0], "multi_modal_data": None}, ids[0], np.array(ids[0])):
        assert tokens_of(generate(cpu_llm, single, scored())) == tokens_of(expected[:1])
    assert generate(cpu_llm, [], scored()) == []


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ("", {}, "empty"),
        ({"prompt_token_ids": []}, {}, "empty"),
        (float("nan"), {}, "should be a string.*nan"),
        (None, {}, "should be a string"),
        ("\udc80", {}, "not valid Unicode"),
        ([1, 331], {}, "token id 331"),
        ([-1], {}, "token id -1"),
        ([1.5], {}, "integers"),
        ({"role": "user", "content": "a"}, {}, r"chat\(\)"),
        ({"promt": "a"}, {}, "Did you mean 'prompt'"),
        ({"prompt": "a", "multi_modal_data": {}}, {}, "images"),
        ([5] * 256, {}, "^This model's maximum context length is 256"),
        pytest.param("z" * 10**7, {}, "10,000,000 characters", id="huge"),
        ("a", {"stop_token_ids": [331]}, "stop_token_ids has token id 331"),
        ("a", {"logit_bias": {331: 1}}, "logit_bias"),
        ("a", {"allowed_token_ids": [EOS], "min_tokens": 1}, "rule out every one"),
    ],
)
def test_a_bad_prompt_in_a_batch_is_named_and_the_engine_goes_on(prompt, params, message, cpu_llm, tiny):
    with pytest.raises(RequestError, match=message) as error:
        generate(cpu_llm, [TEXTS[0], prompt], [scored(), SamplingParams(**params)])
    assert "index 1" in str(error.value)
    assert_idle(cpu_llm)
    assert_matches(tiny.model, generate(cpu_llm, TEXTS, scored()))


def test_bad_calls(cpu_llm, tiny):
    changed = SamplingParams()
    changed.temperature = float("nan")
    for arguments, message in (
        ({"sampling_params": [scored()]}, "2 prompts but 1 SamplingParams"),
        ({"sampling_params": {"temperature": 0}}, "should be SamplingParams"),
        ({"sampling_params": changed}, "temperature"),
        ({"lora_request": object()}, "enable_lora=True"),
        ({"lora_requests": object()}, "takes lora_requests. Did you mean 'lora_request'"),
    ):
        with pytest.raises(RequestError, match=message):
            cpu_llm.generate(TEXTS, **arguments)
    with pytest.raises(RequestError, match="one column"):
        cpu_llm.generate(pd.DataFrame({"text": TEXTS}))
    with (
        open_engine(tiny.path, max_logprobs=None) as llm,
        pytest.raises(RequestError, match="max_logprobs=20"),
    ):
        complete(llm, logprobs=21)


@pytest.mark.parametrize("eos", [EOS, END_OF_TURN])
def test_every_end_of_sequence_token_stops(eos, cpu_llm):
    forced = {"logit_bias": {eos: 100}}
    ended = complete(cpu_llm, **forced, logprobs=0)
    assert (ended.token_ids, ended.text, ended.finish_reason, ended.stop_reason) == ([eos], "", "stop", None)
    assert eos in ended.logprobs[0]
    assert complete(cpu_llm, **forced, min_tokens=3).token_ids.index(eos) == 3
    ignored = complete(cpu_llm, **forced, ignore_eos=True)
    assert (ignored.token_ids, ignored.text, ignored.finish_reason) == ([eos] * 16, "", "length")
    shown = complete(cpu_llm, **forced, ignore_eos=True, skip_special_tokens=False, max_tokens=1)
    assert shown.text == cpu_llm.get_tokenizer().decode([eos])


@pytest.mark.parametrize("keeps", [False, True])
def test_stop_tokens_and_strings(keeps, cpu_llm, tiny):
    letters = tiny.tokenizer.convert_tokens_to_ids(list("abcdefghijklmnop"))
    shared = SEEDED | {"allowed_token_ids": letters, "temperature": 9, "include_stop_str_in_output": keeps}
    free = complete(cpu_llm, **shared)

    place = free.token_ids.index(token := free.token_ids[9])
    by_token = complete(cpu_llm, **shared, stop_token_ids=[token])
    assert (by_token.token_ids, by_token.text) == (free.token_ids[: place + 1], free.text[: place + keeps])
    assert (by_token.finish_reason, by_token.stop_reason) == ("stop", token)

    stop = free.text[10:13]
    by_string = complete(cpu_llm, **shared, stop=stop)
    assert (by_string.token_ids, by_string.text) == (free.token_ids[:13], free.text[: 13 if keeps else 10])
    assert by_string.stop_reason == stop
    deltas = cpu_llm.stream(TEXTS[0], SamplingParams(**shared, stop=stop))
    assert "".join(delta.outputs[0].text for delta in deltas) == by_string.text
    assert complete(cpu_llm, **shared, stop=stop, min_tokens=13).text == free.text


def test_lengths_and_no_text(cpu_llm):
    (output,) = generate(cpu_llm, random_prompts(250), SamplingParams(max_tokens=None, ignore_eos=True))
    assert (len(output.outputs[0].token_ids), output.outputs[0].finish_reason) == (6, "length")
    bare = complete(cpu_llm, detokenize=False, logprobs=0)
    assert (bare.text, bare.logprobs[0][bare.token_ids[0]].decoded_token) == ("", None)


def test_a_stream_adds_up_to_what_generate_returns(llm):
    params = SamplingParams(**SEEDED, n=2, logprobs=1, prompt_logprobs=0)
    finals, deltas = generate(llm, TEXTS, params), list(llm.stream(TEXTS, params))
    for final in finals:
        own = [delta for delta in deltas if delta.prompt_index == final.prompt_index]
        assert [delta.finished for delta in own] == [False] * (len(own) - 1) + [True]
        assert [len(delta.prompt_logprobs) for delta in own if delta.prompt_logprobs] == [
            len(final.prompt_token_ids)
        ]
        for whole in final.outputs:
            parts = [part for delta in own for part in delta.outputs if part.index == whole.index]
            assert [part.token_ids for part in parts] == [[token] for token in whole.token_ids]
            assert (
                "".join(part.text for part in parts)
                == whole.text
                == llm.get_tokenizer().decode(whole.token_ids, skip_special_tokens=True)
            )
            assert [list(part.logprobs[0]) for part in parts] == [list(entry) for entry in whole.logprobs]
    params.output_kind = RequestOutputKind.FINAL_ONLY
    assert tokens_of(llm.stream(TEXTS, params)) == tokens_of(finals)


def test_chat(cpu_llm, tmp_path):
    def prompt(messages, **arguments):
        (output,) = cpu_llm.chat(messages, scored(1), use_tqdm=False, **arguments)
        assert output.prompt_token_ids.count(BOS) == output.prompt.count("<s>")
        return output.prompt

    hello = [{"role": "user", "content": "hi"}]
    assert prompt(hello) == prompt([hello]) == "<s>user: hi<|end|>assistant:"
    assert prompt([{"role": "user", "content": [{"type": "text", "text": "hi"}]}]) == prompt(hello)
    assert prompt(hello, add_generation_prompt=False) == "<s>user: hi<|end|>"
    assert prompt([*hello, {"role": "assistant", "content": "so"}], continue_final_message=True).endswith(
        ": so"
    )
    assert prompt(hello, tools=[{"name": "f"}], chat_template_kwargs={"note": "!"}).startswith(
        '<s>tools: [{"name": "f"}]!'
    )
    (tmp_path / "own.jinja").write_text("[{{ messages[0].content }}]", encoding="utf-8-sig")
    assert prompt(hello, chat_template=str(tmp_path / "own.jinja")) == "[hi]"
    for messages, message in (
        (
            [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}],
            "'image_url' is not supported",
        ),
        (
            [{"role": "user", "content": [{"type": "image", "image": "a.png", "text": ""}]}],
            "'image' is not supported",
        ),
        ([{"role": "bad", "content": ""}], "no such role"),
        ([{"role": "user"}], "no 'content'"),
        (["hi"], "should be a dict"),
        ("hi", "should be a list"),
        ([], "at least one message"),
    ):
        with pytest.raises(RequestError, match=message):
            prompt(messages)


def test_chat_takes_the_arguments_of_vllms(cpu_llm, monkeypatch):
    hello, templates = [{"role": "user", "content": "hi"}], {"default": "a", "tool_use": "the"}
    monkeypatch.setattr(cpu_llm.get_tokenizer(), "chat_template", templates)
    arguments = {"chat_template": "tool_use", "chat_template_content_format": "string"}
    assert cpu_llm.chat(hello, scored(1), False, None, **arguments)[0].prompt == "the"
    for messages, arguments, message in (
        (hello, {"chat_template": Path("missing.jinja")}, "neither a file nor"),
        (hello, {"chat_template_content_format": "openai"}, "as a string"),
        ([hello, [{"role": "user"}]], {}, "no 'content'.*index 1"),
    ):
        with pytest.raises(RequestError, match=message):
            cpu_llm.chat(messages, **arguments)


def test_a_template_that_never_ends_is_stopped_on_any_thread(cpu_llm, monkeypatch):
    endless = "{% set n = range(99999) %}{% for i in n %}{% for j in n %}{% endfor %}{% endfor %}"
    hello = [{"role": "user", "content": "hi"}]
    with monkeypatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setattr("engine.api.text.chat._MAX_SECONDS", 0.1)
        elsewhere = pool.submit(cpu_llm.render_chat, hello, chat_template=endless)
        for call in (lambda: cpu_llm.chat(hello, chat_template=endless), elsewhere.result):
            with pytest.raises(RequestError, match=r"took more than 0\.1 seconds"):
                call()
    assert cpu_llm.render_chat(hello)["prompt"] == "<s>user: hi<|end|>assistant:"


def test_tokens_that_the_publisher_suppresses_come_only_if_allowed(tiny, tmp_path):
    folder = shutil.copytree(tiny.path, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": [7, 10**6]}))
    params = [scored(2, logit_bias={7: 100, 8: 50}), scored(2, allowed_token_ids=[7])]
    with open_engine(folder) as llm:
        outputs = generate(llm, random_prompts(4, 4), params)
    assert [output.outputs[0].token_ids for output in outputs] == [[8, 8], [7, 7]]


def test_the_models_defaults_and_template_can_be_replaced(tiny, tmp_path):
    folder = shutil.copytree(tiny.path, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 1, "max_new_tokens": 3}))
    (folder / "chat_template.jinja").unlink()
    hello = [{"role": "user", "content": "hi"}]
    with open_engine(folder) as llm:
        assert tokens_of(generate(llm, TEXTS, None)) == tokens_of(generate(llm, TEXTS, scored(3)))
        with pytest.raises(RequestError, match="no chat template"):
            llm.chat(hello)
    with open_engine(folder, generation_config="vllm", chat_template="{{ messages[0].content }}!") as llm:
        assert llm.get_default_sampling_params() == SamplingParams()
        assert llm.render_chat(hello)["prompt"] == "hi!"
    with open_engine(tiny.path, generation_config=folder) as llm:
        assert llm.get_default_sampling_params().top_k == 1
    with open_engine(folder, override_generation_config={"max_new_tokens": None, "top_p": 0.5}) as llm:
        # The commands and the server have lengths of their own, for a model that sets none.
        assert llm.get_default_sampling_params().model_dump(exclude_unset=True) == {"top_k": 1, "top_p": 0.5}


def test_progress_is_shown_unless_declined(cpu_llm, capsys):
    generate(cpu_llm, TEXTS, scored())
    assert capsys.readouterr().err == ""
    cpu_llm.generate(TEXTS, scored())
    assert "2/2" in capsys.readouterr().err


@pytest.mark.parametrize("backend", ["uni", "mp"])
def test_ctrl_c_at_any_point_of_a_step_leaves_the_engine_working(backend, tiny, device, monkeypatch):
    with open_engine(
        tiny.path, device=device, async_scheduling=True, distributed_executor_backend=backend
    ) as llm:
        worker, handler = llm._front.loop.replicas[0].worker, signal.getsignal(signal.SIGINT)
        for method, presses in [
            (method, presses) for method in ("forward", "sample", "collect") for presses in (1, 2)
        ]:
            call = getattr(worker, method)

            def call_then_interrupt(*arguments, call=call, presses=presses):
                result = call(*arguments)
                for _ in range(presses):
                    os.kill(os.getpid(), signal.SIGINT)
                return result

            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(worker, method, call_then_interrupt)
                generate(llm, random_prompts(40, 200, 9), scored(50))
            assert signal.getsignal(signal.SIGINT) is handler
            assert_idle(llm)
            assert_matches(tiny.model, generate(llm, random_prompts(40, 200), scored()))


def test_threads_share_one_engine(llm, tiny):
    with ThreadPoolExecutor(4) as pool:
        batches = pool.map(lambda seed: generate(llm, random_prompts(9, 30, seed=seed), scored()), range(8))
        assert_matches(tiny.model, [output for batch in batches for output in batch])
    assert_idle(llm)


def test_a_long_call_in_one_thread_holds_up_neither_a_short_one_nor_close(tiny):
    long_context = {"hf_overrides": {"max_position_embeddings": 10**5}, "num_gpu_blocks_override": 10**4}
    with ThreadPoolExecutor(1) as pool, open_engine(tiny.path, **long_context) as llm:
        long = pool.submit(generate, llm, "a", SamplingParams(max_tokens=None, ignore_eos=True))
        while not scheduler_of(llm).running:
            time.sleep(0.001)
        assert_matches(tiny.model, generate(llm, TEXTS, scored()))
        llm.close()
        with pytest.raises(EngineError, match="closed"):
            long.result()


def test_close_frees_the_pool_and_later_calls_say_so(tiny):
    llm = open_engine(tiny.path)
    stream = llm.stream(TEXTS, scored(50))
    next(stream)
    pool = weakref.ref(llm._front.loop.replicas[0].worker.runner.pool.pages[0][0])
    llm.close()
    llm.close()
    assert pool() is None
    for call in (lambda: list(stream), lambda: generate(llm, TEXTS, scored())):
        with pytest.raises(EngineError, match="closed"):
            call()
