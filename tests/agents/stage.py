"""The server's routes in this process, on a free port of the loopback, which starts in a moment."""

import http.client
import json
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from engine import AsyncLLM
from engine.loading.core_plugin import create_host
from engine.server.app import create_app
from engine.server.catalog import Catalog
from engine.server.dialect import find_parsers
from engine.server.http import answering, listen, url_of
from engine.server.options import ServerOptions
from engine.server.service import Service
from engine.server.status import Status
from tests.support.plugins import puppet
from tests.support.server import anthropic_client, openai_client, read_answer
from tests.support.tiny import OPTIONS

CONTEXT = 8000
PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
ROOMY = OPTIONS | {"num_gpu_blocks_override": 1500, "max_num_batched_tokens": 2048, "max_model_len": CONTEXT}


@dataclass
class Stage:
    service: Service
    url: str
    script: Path | None

    def __post_init__(self):
        self.client, self.anthropic = openai_client(self.url), anthropic_client(self.url)
        self.tokenizer, self.prompts, submit = self.service.codec.tokenizer, [], self.service.llm.submit

        def note_and_submit(prompts, *others, **options):
            decode = self.tokenizer.decode
            self.prompts += [each.get("prompt") or decode(each["prompt_token_ids"]) for each in prompts]
            return submit(prompts, *others, **options)

        self.service.llm.submit = note_and_submit

    def post(self, path, body, headers=()):
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=300)
        connection.request("POST", path, json.dumps(body), dict(headers))
        return read_answer(connection)

    def ask(self, api, **fields):
        """Unless something else has been dictated, the model says nothing."""
        if not self.script.exists():
            self.dictate("")
        answer = self.post(PATHS[api], fields)
        assert answer.status == 200, answer.text
        return answer.json

    def dictate(self, text):
        puppet.dictate(self.script, self.tokenizer, text)


@contextmanager
def staged(model, script=None, plugins=(), server_options=(), **engine_options):
    options, status = (
        ServerOptions(port=0, api_key=[], **dict(server_options)),
        Status(),
    )
    parsers = find_parsers(options.tool_call_parser, create_host(plugins).list_tool_parsers())
    if script:
        # Or a step that is launched ahead would take a token of the next script.
        plugins = [puppet, *plugins]
        engine_options |= {"script": str(script), "async_scheduling": False}
    llm = AsyncLLM(model, plugins=plugins, distributed_executor_backend="uni", **engine_options)
    with closing(llm), listen(options) as listener, answering(create_app(options, status), listener):
        status.service, status.phase = Service(llm, Catalog("m", []), options, parsers, None), "serving"
        yield Stage(status.service, url_of(listener), script)


@contextmanager
def staged_family(family, model, folder, tokenizer=None, **options):
    (tokenizer or family.make_tokenizer()).save_pretrained(folder / "tokenizer")
    with staged(model.path, folder / "script", tokenizer=folder / "tokenizer", **ROOMY | options) as stage:
        yield stage
