"""What `engine serve` makes of its flags and its config file, and what it refuses before loading anything."""

import asyncio
import logging
import signal
import socket

import pytest
from fastapi import FastAPI

from engine.cli import serve
from engine.cli.main import main
from engine.plugin.core_options import IGNORED_SWITCHES
from engine.server import lifecycle
from engine.server.guards import add_guards
from engine.server.http import warn_if_exposed
from engine.server.options import ServerOptions
from engine.server.status import Status


@pytest.fixture(autouse=True)
def untouched_process(monkeypatch):
    for name in ("ENGINE_API_KEY", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)
    yield
    logging.getLogger("engine").setLevel(logging.NOTSET)


@pytest.fixture
def parsed(monkeypatch):
    def parse(*words):
        calls = []
        monkeypatch.setattr(lifecycle, "serve", lambda *arguments: calls.append(arguments[:3]))
        assert main(["serve", *map(str, words)]) == 0
        return calls[0]

    return parse


def test_defaults_and_vllms_spellings(parsed):
    options, *_ = parsed("m")
    assert (options.host, options.port, options.api_key) == ("127.0.0.1", 8000, [])
    options, values, _ = parsed(
        *("--model", "m", "-tp", "1", "--served_model_name", "a", "b", "--allowed-origins", '["http://x"]'),
        *("--lora-modules", "one=/p=q", '{"name": "two", "path": "r", "base_model_name": "m"}'),
    )
    assert (options.served_model_name, options.allowed_origins) == (["a", "b"], ["http://x"])
    assert [(each.name, each.path) for each in options.lora_modules] == [("one", "/p=q"), ("two", "r")]
    assert values == {"model": "m", "tensor_parallel_size": "1"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_override_the_config_file(encoding, parsed, tmp_path):
    lines = [
        "model: m",
        "Port: 1",
        "served-model-name: [a, 3.10]",
        "api_key: 01234",
        "max-model-len: 9",
        "dtype:",
    ]
    lines += ["plugins: no:awq", "lora-modules:", "  - name: one", "    path: p", "enforce-eager: true"]
    (config := tmp_path / "serve.yaml").write_bytes("\r\n".join(lines).encode(encoding))
    options, values, plugins = parsed("--config", config)
    assert (options.port, options.served_model_name, options.api_key) == (1, ["a", "3.10"], ["01234"])
    assert (values, plugins) == ({"model": "m", "max_model_len": "9", "enforce_eager": True}, ["no:awq"])
    options, values, _ = parsed("n", "--config", config, "--served-model-name", "b", "--no-enforce-eager")
    assert (options.served_model_name, values["model"], values["enforce_eager"]) == (["b"], "n", False)


def test_vllms_idle_flags_are_passed_on(parsed):
    flags = [f"--{name}" for name in IGNORED_SWITCHES]
    assert parsed("m", *flags)[1] == {"model": "m"} | dict.fromkeys(IGNORED_SWITCHES, True)


def test_the_key_may_come_from_the_environment(parsed, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    assert parsed("m")[0].api_key == ["theirs"]
    assert parsed("m", "--api-key", "a", "b")[0].api_key == ["a", "b"]


@pytest.mark.parametrize(
    ("flags", "config", "words"),
    [
        (["--port", "70000"], None, "port: should be less"),
        (["--api-key", ""], None, "not empty"),
        (["--api-key", "secret\x01"], None, "printable"),
        (["--lora-modules", "path-alone"], None, "NAME=PATH"),
        (["--lora-modules", "a=x", "a=y"], None, "Two models are named 'a'"),
        (["--lora-modules", "a=/no/such/adapter"], None, "'/no/such/adapter' cannot be used"),
        (["--lora-modules", "a=x", "--no-enable-lora"], None, "enable_lora=True"),
        (["--lora-dir", ".", "--plugins", "no:lora"], None, "lora_request, which no plugin takes"),
        (["--lora-dir", "/no/such/folder"], None, "is not a folder"),
        (["--tool-call-parser", "hermit"], None, "Choose one of auto, none, hermes"),
        (["--reasoning-parser", "qwen"], None, "Choose one of auto, none, qwen3"),
        (["--distributed-executor-backend", "uni"], None, "in another process"),
        (["--override-generation-config", '{"temprature": 1}'], None, "but not 'temprature'"),
        (["--config", "/no/such/file"], None, "cannot be read"),
        ([], "api-key: secret: [", "not valid YAML at line 1"),
        ([], "api-key: *secret", "not valid YAML"),
        ([], "api-key: #secret", "is empty"),
        (["--allowed-origins", "http://a,http://b"], None, "with spaces between them"),
        ([], "- port", "should hold lines"),
        ([], "api-kee: secret", "Did you mean 'api_key'?"),
        ([], "max-model-length: 9", "Did you mean 'max_model_len'?"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refusals_come_before_any_worker(flags, config, words, tiny, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("engine.api.front.Supervisor", lambda *_: pytest.fail("a worker was started"))
    if config:
        (tmp_path / "config.yaml").write_text(config)
        flags = ["--config", str(tmp_path / "config.yaml")]
    assert main(["serve", str(tiny.path), "--port", "0", "--device", "cpu", *flags]) == 1
    assert words in (printed := capsys.readouterr().err)
    assert "secret" not in printed


def test_a_port_in_use_is_refused_at_once(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "never-opened", "--port", str(taken.getsockname()[1])]) == 1
    assert "already in use. Choose another --host or --port." in capsys.readouterr().err


def test_without_the_extra_it_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setattr(serve, "is_importable", lambda module: module != "uvicorn")
    assert main(["serve", "m"]) == 1
    assert "needs uvicorn: pip install 'engine[serve]'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("address", "keys", "warns"),
    [
        ("127.0.0.1", [], False),
        ("::1", [], False),
        ("0.0.0.0", [], True),
        ("::", [], True),
        ("0.0.0.0", ["k"], False),
    ],
)
def test_an_exposed_server_without_a_key_warns(address, keys, warns, caplog):
    warn_if_exposed(address, ServerOptions(api_key=keys))
    assert ("Set --api-key" in caplog.text) == warns


@pytest.mark.parametrize(
    ("allowed", "origin", "status"),
    [
        (None, "http://localhost:3000", 200),
        (None, "vscode-file://vscode-app", 200),
        (None, "https://chat.example", 403),
        (None, "http://localhost.chat.example", 403),
        (None, "null", 403),
        (["https://Chat.example/"], "https://chat.example", 200),
        (["https://chat.example"], "https://chatXexample", 403),
        (["*"], "null", 200),
    ],
)
def test_without_a_key_only_allowed_pages_reach_a_route(allowed, origin, status):
    add_guards(app := FastAPI(), ServerOptions(allowed_origins=allowed), Status("serving"))
    scope = {"type": "http", "method": "GET", "path": "/openapi.json", "query_string": b""}
    sent = []

    async def send(message):
        sent.append(message)

    asyncio.run(app(scope | {"headers": [(b"origin", origin.encode())]}, None, send))
    assert sent[0]["status"] == status
    assert ((b"access-control-allow-origin", origin.encode()) in sent[0]["headers"]) == (status == 200)
