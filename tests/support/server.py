"""`engine serve` in a process of its own, on a free port of the loopback."""

import http.client
import json
import os
import re
import subprocess
import sys
import time
from contextlib import closing, suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.paths import python_path_with
from tests.support.plugins import hazard
from tests.support.processes import workers_of

ROOT = Path(__file__).parent.parent.parent


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.02)
    return result


def is_gone(process):
    """An orphan stays a zombie where nothing reaps it."""
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def as_flags(options):
    for name, value in options.items():
        if isinstance(value, bool):
            yield f"--{name}" if value else f"--no-{name}"
        else:
            values = value if isinstance(value, list) else [value]
            yield from (f"--{name}", *(json.dumps(v) if isinstance(v, dict) else str(v) for v in values))


def openai_client(url, key=None):
    import openai

    return openai.OpenAI(base_url=f"{url}/v1", api_key=key or "none", max_retries=0)


def anthropic_client(url, key=None):
    import anthropic

    return anthropic.Anthropic(base_url=url, api_key=key or "none", max_retries=0)


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text, parse_constant=lambda name: 1 / 0)

    @property
    def events(self):
        """Of a stream, which must end as streams do."""
        *payloads, last = re.findall(r"^data: (.*)$", self.text, re.MULTILINE)
        assert last == "[DONE]"
        return list(map(json.loads, payloads))


class Server:
    command = sys.executable, "-m", "engine", "serve"

    def __init__(self, model, scratch, *arguments, with_hazards=True, **options):
        self.orders, self._log = Path(scratch, "orders"), Path(scratch, "server.log")
        self.orders.mkdir(exist_ok=True)
        self.key = options.get("api_key")
        if with_hazards:
            options |= {"plugins": hazard.__name__, "orders": self.orders}
        flags = [*arguments, "--port", "0", *as_flags(options)]
        environment = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}
        environment["PYTHONPATH"] = python_path_with(ROOT)
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*self.command, str(model), *flags], stdout=log, stderr=log, env=environment
            )

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        self.process.kill()
        self.process.wait()
        if failure:
            print(self.log, file=sys.stderr)

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    @cached_property
    def port(self):
        return int(self._wait(lambda: re.search(r"Listening on http://127.0.0.1:(\d+)", self.log))[1])

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @cached_property
    def client(self):
        return openai_client(self.url, self.key)

    @cached_property
    def anthropic(self):
        return anthropic_client(self.url, self.key)

    def wait_ready(self):
        self._wait(lambda: self.call("/health").status == 200, seconds=600)
        return self

    def worker(self):
        return self._wait(lambda: workers_of(self.process.pid))[0]

    def order(self, name, text=""):
        hazard.leave_order(self.orders, name, text)

    def send(self, path, body=None, headers=(), method=None):
        """The connection, whose answer is still to be read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)
        headers = ({"Authorization": f"Bearer {self.key}"} if self.key else {}) | dict(headers)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        return connection

    def call(self, path, body=None, headers=(), method=None):
        return read_answer(self.send(path, body, headers, method))

    def health(self):
        return self.call("/health").json

    def metrics(self):
        """Summed over their labels, and the ends by reason too."""
        totals = {}
        for family in text_string_to_metric_families(self.call("/metrics").text):
            for sample in family.samples:
                totals[sample.name] = totals.get(sample.name, 0) + sample.value
                if reason := sample.labels.get("finished_reason"):
                    totals[f"finished:{reason}"] = sample.value
        return totals

    def wait_for_load(self, running, waiting=0):
        def has_load():
            metrics = self.metrics()
            load = metrics["vllm:num_requests_running"], metrics["vllm:num_requests_waiting"]
            return load == (running, waiting) and (running or metrics["vllm:kv_cache_usage_perc"] == 0)

        self._wait(has_load, seconds=30)

    def _wait(self, condition, seconds=120):
        def check():
            result = condition()
            assert result or self.process.poll() is None, self.log
            return result

        return wait_until(check, seconds)


def read_answer(connection):
    with closing(connection):
        response = connection.getresponse()
        return Answer(response.status, response.headers, response.read().decode())
