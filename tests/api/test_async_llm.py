import asyncio
import gc
import json
import threading
from dataclasses import asdict

import pytest

from engine import AsyncLLM, EngineError, RequestError, RequestOutputKind, SamplingParams
from tests.support.reference import assert_idle, assert_matches
from tests.support.tiny import OPTIONS, random_prompts, scored

LOCAL = OPTIONS | {"distributed_executor_backend": "uni"}


@pytest.fixture(scope="module", params=["uni", None], ids=["in process", "by default"])
def engine(request, tiny, device):
    engine = AsyncLLM(tiny.path, **OPTIONS | {"device": device}, distributed_executor_backend=request.param)
    assert hasattr(engine._front.loop.replicas[0].worker, "processes") == (request.param is None)
    yield engine
    engine.shutdown()


async def collect(stream):
    return [output async for output in stream]


def test_concurrent_requests_finish_though_they_share_an_id_and_one_is_bad(engine, tiny):
    async def main():
        prompts = [*random_prompts(*range(3, 90, 4)), "weights " * 245, "z" * 2100]
        streams = (collect(engine.generate(prompt, scored(5), "same")) for prompt in prompts)
        return await asyncio.gather(*streams, return_exceptions=True)

    *streams, bad = asyncio.run(main())
    assert isinstance(bad, RequestError)
    for *earlier, last in streams:
        assert (last.request_id, last.finished) == ("same", True)
        assert all(last.outputs[0].text.startswith(output.outputs[0].text) for output in earlier)
    assert_matches(tiny.model, [stream[-1] for stream in streams])


def test_a_slow_reader_loses_no_delta(engine):
    async def main(kind):
        outputs = []
        async for output in engine.generate("the dog", scored(20, output_kind=kind)):
            outputs.append(output.outputs[0].token_ids)
            await asyncio.sleep(0.01)
        return outputs

    (whole,) = asyncio.run(main(RequestOutputKind.FINAL_ONLY))
    assert [token for delta in asyncio.run(main(RequestOutputKind.DELTA)) for token in delta] == whole


def test_submit_starts_all_prompts_or_none_and_joins_what_is_unread(engine, tiny):
    params = scored(12, prompt_logprobs=-1, output_kind=RequestOutputKind.DELTA)

    async def main():
        with pytest.raises(RequestError, match="index 1"):
            await engine.submit(["a", ""], params)
        assert engine.get_stats().num_waiting == 0
        with await engine.submit(random_prompts(5, 170), params) as stream:
            while (stats := engine.get_stats()).num_running + stats.num_waiting:
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.1)
            return await collect(stream)

    outputs = asyncio.run(main())
    assert [(output.finished, len(output.outputs[0].token_ids)) for output in outputs] == [(True, 12)] * 2
    assert_matches(tiny.model, outputs, with_prompts=True)


def test_two_tasks_can_share_a_stream_and_stats_are_plain_data(engine):
    async def main():
        with await engine.submit(["a", "the dog"], scored(5)) as stream:
            return await asyncio.wait_for(asyncio.gather(collect(stream), collect(stream)), 60)

    before = engine.get_stats().finish_reasons["length"]
    assert sum(output.finished for outputs in asyncio.run(main()) for output in outputs) == 2
    assert json.loads(json.dumps(asdict(engine.get_stats())))["finish_reasons"]["length"] == before + 2


@pytest.mark.parametrize("constraint", [None, {"regex": "a"}])
def test_huge_prompts_hold_up_no_stream_and_no_other_prompt(constraint, engine, monkeypatch):
    encode, may_finish, seen, threads = engine._front.admission.codec.encode, threading.Event(), [], set()
    params = SamplingParams(structured_outputs=constraint)

    def slowly(texts, **options):
        if any(text.startswith("zzz") for text in texts):
            threads.add(threading.get_ident())
            assert may_finish.wait(20)
            seen.extend(texts)
        return encode(texts, **options)

    async def main():
        huge = [asyncio.create_task(engine.submit("z" * 10**7, params)) for _ in range(40)]
        await asyncio.sleep(0)
        assert (await collect(engine.generate("weights " * 250, scored(2))))[-1].finished
        may_finish.set()
        for error in await asyncio.gather(*huge, return_exceptions=True):
            assert "maximum context length" in str(error)

    monkeypatch.setattr(engine._front.admission.codec, "encode", slowly)
    asyncio.run(main())
    assert sum(map(len, seen)) < 10**7, "a text that cannot fit is not tokenized to its end"
    assert len(threads) == 1, "tokenizing several at once would take too much memory"


def test_abort_cancel_and_leaving_early_give_everything_back(engine):
    params = scored(None, n=200, temperature=1, logprobs=None)

    async def main():
        aborted, cancelled, left = (engine.generate("the dog", params, name) for name in "abc")
        await anext(left)
        task = asyncio.create_task(collect(cancelled))
        reading = asyncio.create_task(collect(aborted))
        await asyncio.sleep(0)
        await engine.abort("a")
        task.cancel()
        await left.aclose()
        with pytest.raises(asyncio.CancelledError):
            await task
        return (await reading)[-1]

    last = asyncio.run(main())
    assert last.finished
    assert {completion.finish_reason for completion in last.outputs} == {"abort"}
    assert_idle(engine)


def test_closing_fails_open_requests_and_later_ones(tiny):
    async def main():
        async with AsyncLLM(tiny.path, **LOCAL) as engine:
            stream = engine.generate("the dog", scored(None, n=200, temperature=1, logprobs=None))
            await anext(stream)
        for unfinished in (stream, engine.generate("the dog")):
            with pytest.raises(EngineError, match="closed"):
                await collect(unfinished)

    asyncio.run(main())


def test_a_dropped_engine_ends_its_thread(tiny):
    before = set(threading.enumerate())
    engine = AsyncLLM(tiny.path, **LOCAL)
    (thread,) = [thread for thread in set(threading.enumerate()) - before if thread.name == "engine-steps"]
    del engine
    gc.collect()
    assert not thread.is_alive()


def test_a_request_can_be_aborted_while_it_is_tokenized(tiny):
    async def main():
        roomy = {"hf_overrides": {"max_position_embeddings": 10**5}, "num_gpu_blocks_override": 10**4}
        async with AsyncLLM(tiny.path, **LOCAL | roomy) as engine:
            reading = asyncio.create_task(collect(engine.generate("the dog " * 400, scored(300), "long")))
            await asyncio.sleep(0)
            await engine.abort(["long"])
            with pytest.raises(RequestError, match="takes one prompt"):
                await collect(engine.generate(["a", "b"]))
            return (await reading)[-1]

    assert asyncio.run(main()).outputs[0].finish_reason == "abort"
