"""Real servers start, lose workers, give up, drain and are killed."""

import socket
from pathlib import Path

import openai
import psutil
import pytest

from engine import SamplingParams
from tests.support.plugins.hazard import POISON, leave_order
from tests.support.server import Server, is_gone, read_answer, wait_until
from tests.support.tiny import OPTIONS, generate

STORY = {"prompt": "the dog", "max_tokens": 200, "seed": 4, "ignore_eos": True}
GONE_SECONDS = 5


@pytest.fixture
def start(tiny, tmp_path):
    def start(first_order=None, **options):
        if first_order:
            (tmp_path / "orders").mkdir()
            leave_order(tmp_path / "orders", first_order)
        return Server(
            tiny.path, tmp_path, **OPTIONS | {"served_model_name": "tiny", "kernels": "torch"} | options
        )

    return start


def story_of(llm):
    params = SamplingParams(**{name: value for name, value in STORY.items() if name != "prompt"})
    return generate(llm, STORY["prompt"], params)[0].outputs[0]


def tell(server, **fields):
    return server.send("/v1/completions", STORY | {"stream": True, "return_token_ids": True} | fields)


def assert_told(connection, story):
    choices = [event["choices"][0] for event in read_answer(connection).events]
    assert [token for choice in choices for token in choice["token_ids"]] == story.token_ids
    assert "".join(choice["text"] for choice in choices) == story.text


def wait_for_tokens(server, count=3):
    before = server.metrics()["vllm:generation_tokens_total"]
    wait_until(lambda: server.metrics()["vllm:generation_tokens_total"] >= before + count)


def pester(server):
    """Its exit status, which no signal during the cleaning up may change."""
    wait_until(lambda: server.process.terminate() or server.process.poll() is not None, seconds=20)
    return server.process.returncode


def assert_left_nothing(server, worker):
    # A killed process closes its files one by one, and its worker may be gone before its port is.
    server.process.wait(GONE_SECONDS)
    wait_until(lambda: is_gone(worker), GONE_SECONDS)
    socket.create_server(("127.0.0.1", server.port)).close()


def test_streams_outlive_a_killed_and_a_frozen_worker_and_a_poisonous_request(start, llm, device):
    story = story_of(llm)
    fast = {"kernels": "auto"} if device == "cuda" else {}
    with start("hold", device=device, worker_timeout=3, is_poisonable=True, **fast) as server:
        assert server.call("/health")[::2] == (503, '{"status":"starting"}')
        assert server.call("/v1/completions", STORY).status == 503
        assert server.call("/metrics").status == 200
        (server.orders / "hold").unlink()
        server.wait_ready().order("pace", 0.01)
        assert server.call("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": "b"}).status == 404
        shared = [each.path for each in server.worker().memory_maps() if each.path.startswith("/dev/shm")]
        assert not any(Path(path).exists() for path in shared), "shared memory with a name would outlive it"

        first = tell(server)
        wait_for_tokens(server)
        server.worker().kill()
        wait_until(lambda: server.health()["status"] == "recovering")
        assert server.call("/health").status == 503
        second = tell(server)
        for connection in first, second:
            assert_told(connection, story)

        (frozen := server.worker()).suspend()
        wait_until(lambda: server.health()["restarts"] == 2, seconds=10)
        assert is_gone(frozen)
        assert "hung" in server.wait_ready().health()["last_fault"]["cause"]

        bystander = tell(server)
        wait_for_tokens(server)
        # The client would send it twice more, unless told not to.
        with pytest.raises(openai.InternalServerError, match="even when it ran alone"):
            server.client.with_options(max_retries=2).completions.create(model="tiny", prompt=POISON)
        assert_told(bystander, story)
        health = server.health()
        assert (health["status"], health["restarts"], server.metrics()["engine:worker_restarts_total"]) == (
            "ready",
            5,
            5,
        )
        assert "SIGKILL" in health["first_fault"]["cause"]
        assert ("SIGSEGV" if device == "cpu" else "illegal memory access") in health["last_fault"]["cause"]
        assert server.log.count("SIGKILL") == 1
        server.wait_for_load(running=0)

        # Not even a worker that cannot run a single instruction stays behind.
        (idle := server.worker()).suspend()
        assert not idle.net_connections("inet")
        server.process.kill()
        assert_left_nothing(server, idle)


def test_past_its_budget_the_server_tells_its_clients_and_exits_with_the_cause(start):
    with start(max_worker_restarts=0) as server:
        worker = server.wait_ready().worker()
        server.order("pace", 0.05)
        streamed, whole = tell(server), tell(server, stream=False)
        server.wait_for_load(running=2)
        server.order("once", "raise")
        for error in read_answer(streamed).events[-1], read_answer(whole).json:
            assert error["error"]["code"] == "503"
            assert "ZeroDivisionError: planted in a step" in error["error"]["message"]
        assert pester(server) == 1
        assert "given up" in server.log.splitlines()[-1]
        assert "planted in a step" in server.log.splitlines()[-1]
        assert server.log.count("Traceback") == 1
        assert_left_nothing(server, worker)


def test_sigterm_lets_open_requests_finish_until_the_timeout_and_exits_0(start, cpu_llm):
    limited = {"override_generation_config": {"max_new_tokens": 30}, "enable_log_requests": True}
    with start(shutdown_timeout=5, max_num_seqs=2, **limited) as server:
        worker = server.wait_ready().worker()
        server.order("pace", 0.5)
        short = tell(server)
        server.wait_for_load(running=1)
        endless = tell(server, n=100, prompt="one\ntwo")
        server.wait_for_load(running=2, waiting=99)
        # As a service manager does it.
        for process in psutil.Process(server.process.pid), worker:
            process.terminate()
        wait_until(lambda: server.health()["status"] == "stopping")
        server.order("pace", 0.01)
        assert server.call("/v1/completions", STORY).status == 503
        tokens = [token for event in read_answer(short).events for token in event["choices"][0]["token_ids"]]
        assert tokens == story_of(cpu_llm).token_ids[:30]
        assert "server stopped" in read_answer(endless).events[-1]["error"]["message"]
        assert pester(server) == 0
        assert "Restarting" not in server.log
        assert "one\\ntwo" in server.log
        assert_left_nothing(server, worker)


def test_a_failed_start_prints_the_workers_own_error(start):
    with start("refuse") as server:
        worker = server.worker()
        assert server.process.wait(120) == 1
        assert "ZeroDivisionError: planted at start-up" in server.log.splitlines()[-1]
        assert_left_nothing(server, worker)


@pytest.mark.parametrize(("signal", "status"), [("kill", -9), ("terminate", 0)])
def test_a_server_that_is_ended_while_loading_leaves_nothing(signal, status, start):
    with start("hold") as server:
        worker = server.worker()
        getattr(server.process, signal)()
        assert server.process.wait(10) == status
        assert_left_nothing(server, worker)


def test_a_server_that_is_killed_while_generating_leaves_nothing(start):
    with start() as server:
        worker = server.wait_ready().worker()
        server.order("once", "hang")
        connection = tell(server)
        wait_until(lambda: not (server.orders / "once").exists())
        server.process.kill()
        assert_left_nothing(server, worker)
        connection.close()
