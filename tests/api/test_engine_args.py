"""What vLLM's scripts do beside calling `LLM`."""

import asyncio
import copy

import pytest

import engine
from engine import (
    LLM,
    AsyncEngineArgs,
    AsyncLLM,
    EngineArgs,
    FlexibleArgumentParser,
    OptionError,
    RequestError,
)
from engine.api import front
from tests.support.tiny import OPTIONS, generate, open_engine, scored


def test_attributes_fall_back_on_the_declared_defaults():
    args = EngineArgs("name", max_loras=3)
    args.seed = 4
    assert vars(copy.deepcopy(args)) == {"model": "name", "max_loras": 3, "seed": 4}
    assert (args.tensor_parallel_size, args.enable_lora, args.max_model_len) == (1, False, None)
    assert not hasattr(args, "compilation_config")


def test_a_scripts_own_parser_gets_the_flags(tiny, caplog):
    parser = FlexibleArgumentParser()
    parser.add_argument("--own_flag", type=int)
    EngineArgs.add_cli_args(parser).set_defaults(model=tiny.path, device="cpu")
    args = parser.parse_args(["--own_flag=1", "--num_gpu_blocks_override", "64", "--max-model-len", "0.1k"])
    assert (args.own_flag, args.num_gpu_blocks_override, args.tensor_parallel_size) == (1, 64, 1)
    engine_args = EngineArgs.from_cli_args(args)
    del args.own_flag
    assert vars(engine_args) == vars(args)
    with LLM.from_engine_args(engine_args) as llm:
        assert (llm.plan.max_model_len, llm.plan.kv_tokens) == (100, 1024)
    assert "without effect" not in caplog.text


def test_an_async_engine_is_made_from_them(tiny, cpu_llm):
    async def run():
        options = OPTIONS | {"device": "cpu", "distributed_executor_backend": "uni"}
        async with AsyncLLM.from_engine_args(AsyncEngineArgs(model=tiny.path, **options)) as llm:
            return [output async for output in llm.generate("the", scored())][-1]

    assert (
        asyncio.run(run()).outputs[0].token_ids == generate(cpu_llm, "the", scored())[0].outputs[0].token_ids
    )


def test_importing_a_name_that_only_vllm_has_says_what_to_use():
    assert engine.AsyncLLMEngine is AsyncLLM
    with pytest.raises(ImportError, match=r"no LLMEngine\. Use LLM"):
        from engine import LLMEngine  # noqa: F401


def test_a_token_is_refused_without_being_shown():
    with pytest.raises(OptionError, match="HF_TOKEN") as caught:
        LLM(None, hf_token="hf_secret")
    assert "hf_secret" not in str(caught.value)


@pytest.mark.parametrize("has_own_name", [False, True])
def test_the_tokenizer_has_a_revision_of_its_own(has_own_name, tiny, monkeypatch):
    def load(reference, revision, **others):
        raise LookupError(reference, revision)

    monkeypatch.setattr(front, "load_tokenizer", load)
    with pytest.raises(LookupError) as caught:
        open_engine(tiny.path, tokenizer="other" if has_own_name else None, tokenizer_revision="v2")
    assert caught.value.args == ("other" if has_own_name else str(tiny.path), "v2")


@pytest.mark.parametrize(
    ("keyword", "fix"),
    [
        ("max_tokens", r"SamplingParams\(max_tokens="),
        ("temprature", "in SamplingParams"),
        ("priority", "Leave it out"),
    ],
)
def test_a_wrong_keyword_of_a_call_gets_its_fix(keyword, fix, cpu_llm):
    with pytest.raises(RequestError, match=fix):
        cpu_llm.generate("the", **{keyword: 3})


def test_a_missing_model_is_named_and_a_token_is_never_shown():
    with pytest.raises(OptionError, match="no default model"):
        LLM.from_engine_args(EngineArgs())
    assert repr(EngineArgs("name", hf_token="secret", seed=1)) == "EngineArgs(model='name', seed=1)"


def test_requests_need_not_be_logged(tiny):
    args = AsyncEngineArgs(tiny.path, enable_log_requests=False, **OPTIONS)
    with LLM.from_engine_args(args) as llm:
        assert llm.plan.model == str(tiny.path)
