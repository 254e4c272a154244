"""The server's life, on the main thread: listen, load, serve, drain."""

import gc
import logging
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

from engine.api.async_llm import AsyncLLM
from engine.api.base import front_of
from engine.errors import EngineError, OptionError, WorkerError
from engine.parallel.health import explain_failure
from engine.plugin import ToolParser
from engine.plugin.options import decode_json
from engine.server.adapters import list_adapters
from engine.server.app import create_app
from engine.server.catalog import Catalog
from engine.server.dialect import find_parsers
from engine.server.http import answering, listen, url_of
from engine.server.options import ServerOptions
from engine.server.service import Service
from engine.server.signals import StopRequests
from engine.server.status import Status

logger = logging.getLogger(__name__)
_POLL_SECONDS = 0.1
# For open requests to be told of a failure.
_TELLING_SECONDS = 1
# How long the thread that feeds the device may have to wait for the one that writes to clients.
_SWITCH_SECONDS = 0.0003


def serve(
    options: ServerOptions,
    engine_options: Mapping[str, Any],
    plugins: Sequence[str],
    tool_parsers: Sequence[type[ToolParser]],
    stop_requests: StopRequests,
) -> None:
    """Returns once it has been told to stop. If it cannot start or go on, it raises the cause."""
    if str(engine_options.get("distributed_executor_backend")).lower() == "uni":
        raise OptionError(
            "A server needs its worker in another process, to outlive it. "
            "Leave distributed_executor_backend unset."
        )
    tool_parsers = find_parsers(options.tool_call_parser, tool_parsers)
    catalog, status = Catalog(str(engine_options["model"]), options.served_model_name), Status()
    adapters = list_adapters(catalog, options)
    with listen(options) as listener, answering(create_app(options, status), listener) as http_thread:
        logger.info("Listening on %s, and loading the model.", url := url_of(listener))
        with stop_requests.interrupting():
            expected = None if adapters is None else {"lora_request": adapters}
            llm = AsyncLLM(**engine_options, plugins=plugins, expected_arguments=expected)
        with closing(llm):
            status.service = Service(llm, catalog, options, tool_parsers, _output_limit(llm, engine_options))
            _announce_parsers(status.service)
            # A full collection would otherwise walk torch and transformers, and halt all streams meanwhile.
            gc.collect()
            gc.freeze()
            sys.setswitchinterval(_SWITCH_SECONDS)
            status.phase = "serving"
            logger.info("Serving %r on %s.", catalog.base_names[0], url)
            while not (stop_requests.count or _find_failure(llm, http_thread)):
                time.sleep(_POLL_SECONDS)
            status.phase = "stopping"
            _drain(
                status, options.shutdown_timeout if stop_requests.count else _TELLING_SECONDS, stop_requests
            )
            if failure := _find_failure(llm, http_thread):
                raise failure


def _announce_parsers(service: Service) -> None:
    """This also makes the tool parser, so one that does not suit the tokenizer fails the start."""
    if service.optional_codec:
        tools, reasoning = service.dialect.parser, front_of(service.llm).reasoning
        names = tools.names[0] if tools else "none", reasoning.name if reasoning else "none"
        logger.info("The tool call parser is %s, and the reasoning parser %s.", *names)


def _find_failure(llm: AsyncLLM, http_thread: threading.Thread) -> EngineError | None:
    if (health := llm.get_health()).state == "failed":
        return WorkerError(explain_failure(health))
    if health.state == "closed" or not http_thread.is_alive():
        return EngineError("One of the server's threads has failed. The lines above say why.")
    return None


def _output_limit(llm: AsyncLLM, engine_options: Mapping[str, Any]) -> int | None:
    """As in vLLM, the model's max_new_tokens is a default, and the operator's a limit."""
    overrides = decode_json(engine_options.get("override_generation_config"))
    is_limited = isinstance(overrides, dict) and overrides.get("max_new_tokens")
    return llm.get_default_sampling_params().max_tokens if is_limited else None


def _drain(status: Status, seconds: float, stop_requests: StopRequests) -> None:
    deadline = time.monotonic() + seconds
    if status.num_open_calls:
        logger.info("Stopping once %d open requests are done, or in %g s.", status.num_open_calls, seconds)
    while status.num_open_calls and stop_requests.count < 2 and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
