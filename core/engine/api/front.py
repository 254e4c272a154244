"""An engine put together: what `LLM`, `AsyncLLM` and the command line share."""

import logging
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from transformers import PreTrainedTokenizerBase

from engine.api import chat
from engine.api.admission import Admission
from engine.api.codec import Codec
from engine.api.gatekeepers import Gatekeepers
from engine.api.generation_config import find_eos_ids, read_defaults, read_published
from engine.api.interrupts import interrupts_deferred
from engine.api.loop import Deliveries, Loop
from engine.api.outputs import RequestOutput
from engine.api.prompts import TokensPrompt
from engine.api.recipe import Vocabulary
from engine.api.request import News, Request
from engine.api.stats import Stats
from engine.api.turns import Turns
from engine.errors import EngineError, OptionError, WorkerError, first_line
from engine.loading.core_plugin import create_host
from engine.loading.planner import Blueprint, draw_up
from engine.loading.tokenizers import load_tokenizer
from engine.parallel.process_worker import Launch, ProcessWorker, WorkerFault
from engine.parallel.supervisor import Supervisor
from engine.parallel.worker import LocalWorker, Worker
from engine.plugin import Plan, RequestHandler
from engine.plugin.host import PluginHost

logger = logging.getLogger(__name__)
CLOSED = "This engine has been closed. Create a new one."


class Front:
    def __init__(
        self,
        values: Mapping[str, object],
        plugins: Sequence[object] | None,
        default_backend: str,
        expected_arguments: Mapping[str, Iterable[object]] | None = None,
    ) -> None:
        """`expected_arguments` are keywords that requests will bring, each with the values known so far."""
        plugins = [plugins] if isinstance(plugins, str) else list(plugins or ())
        host = create_host(plugins)
        values = {**_options_for(host, expected_arguments or ()), **values}
        backend = values.get("distributed_executor_backend") or default_backend
        blueprint = draw_up(host, {**values, "distributed_executor_backend": backend})
        options, vocab_size = blueprint.settings.core, blueprint.model.vocab_size
        tokenizer = _load_tokenizer(blueprint)
        published = read_published(blueprint.checkpoint)
        eos_ids = find_eos_ids(published, blueprint.checkpoint.config, tokenizer, vocab_size)
        vocabulary = Vocabulary(vocab_size, eos_ids, None if tokenizer is None else Codec(tokenizer))
        defaults = read_defaults(published, options)
        handlers = _request_handlers(blueprint)
        self.gatekeepers = Gatekeepers(handlers)
        for name, known_values in (expected_arguments or {}).items():
            for value in known_values:
                self.gatekeepers.check({name: value})

        blueprint.checkpoint.fetch()
        create_worker: Callable[[], Worker] = partial(LocalWorker, blueprint)
        if options.distributed_executor_backend == "mp":
            create_worker = partial(ProcessWorker, Launch(blueprint, plugins))
        self.supervisor = Supervisor(create_worker, options.max_worker_restarts)
        self._close_worker = weakref.finalize(self, self.supervisor.close)
        _announce(blueprint, self.plan)
        self.admission = Admission(self.plan, options, vocabulary, defaults, self.gatekeepers)
        self.loop = Loop(self.supervisor.worker, self.plan, options, vocab_size, handlers)
        self._turns = Turns()
        self._is_closed = False
        self._progress_at = time.monotonic()

    @property
    def plan(self) -> Plan:
        return self.supervisor.plan

    @property
    def has_work(self) -> bool:
        return self.loop.has_work or self.supervisor.state == "recovering"

    def render_chat(self, messages: chat.Conversation, **arguments: Any) -> TokensPrompt:
        text = chat.render(self.admission.codec.tokenizer, messages, **arguments)
        return {"prompt": text, "prompt_token_ids": self.admission.tokenize_chat(text)}

    def run(self, requests: list[Request]) -> Generator[RequestOutput, None, None]:
        """Step until these requests are done, yielding their outputs. Leaving early aborts them."""
        inbox: deque[News] = deque()
        for request in requests:
            request.sink = inbox.append
        num_open = len(requests)
        try:
            self.loop.submit(requests)
            while num_open:
                with interrupts_deferred():
                    self._turns.step_or_wait(lambda: self.step(deliver_directly), inbox)
                while inbox:
                    if isinstance(news := inbox.popleft(), EngineError):
                        raise news
                    num_open -= news.finished
                    yield news
        finally:
            if num_open:
                self.loop.abort(requests)

    def step(
        self, deliver: Callable[[Deliveries], None], are_readers_free: Callable[[], bool] = lambda: True
    ) -> None:
        """Run one step, or replace a lost worker. If that cannot be done, every request gets the error."""
        with self._turns.exclusive():
            try:
                self._check_open()
                if self.supervisor.state == "ready":
                    deliver(self.loop.step(are_readers_free))
                    self._progress_at = time.monotonic()
                    self.supervisor.excuse(self.loop.quarantine.take_explained_faults())
                else:
                    self._recover(deliver)
            except WorkerFault as fault:
                self.supervisor.report(fault)
            except EngineError as error:
                deliver(self.loop.fail_all(error))
            except BaseException as error:
                failure = WorkerError(f"A step failed with {type(error).__name__}: {first_line(error)}")
                failure.__cause__ = error
                deliver(self.loop.fail_all(failure))
                if not isinstance(error, Exception):
                    raise

    def check_worker(self) -> None:
        """Notice a worker that was lost while it had nothing to do."""
        with self._turns.exclusive():
            try:
                if self.supervisor.state == "ready":
                    self.supervisor.read_counters()
                    self._progress_at = time.monotonic()
            except WorkerFault as fault:
                self.supervisor.report(fault)

    def read_counters(self) -> Mapping[str, int]:
        self._check_open()
        self.check_worker()
        return self.supervisor.counters

    def read_stats(self) -> Stats:
        stats = self.loop.read_stats()
        stats.counters = dict(self.supervisor.counters)
        stats.seconds_since_progress = time.monotonic() - self._progress_at
        return stats

    def interrupt(self) -> None:
        """Stop a thread that is stepping, even if it waits for a worker to load. `close` must follow."""
        self._is_closed = True
        self.supervisor.interrupt()

    def close(self) -> None:
        self.interrupt()
        with self._turns.exclusive():
            self._close_worker()

    def _recover(self, deliver: Callable[[Deliveries], None]) -> None:
        supervisor = self.supervisor
        fault = supervisor.health.last_fault
        assert fault
        deliver(self.loop.suspend(fault.cause))
        if supervisor.state == "failed":
            raise WorkerError(supervisor.health.explain_failure())
        if supervisor.restart(meanwhile=lambda: deliver(self.loop.stand_by())):
            self.admission.plan = self.plan
            self.loop.resume(supervisor.worker, self.plan)

    def _check_open(self) -> None:
        if self._is_closed or not self._close_worker.alive:
            raise EngineError(CLOSED)


def deliver_directly(deliveries: Deliveries) -> None:
    for request, news in deliveries:
        request.sink(news)


def _options_for(host: PluginHost, arguments: Iterable[str]) -> dict[str, object]:
    options: dict[str, object] = {}
    for name in arguments:
        with host.hooks() as hooks:
            needed = hooks.engine_expect_argument(name=name)
        if needed is None:
            raise OptionError(
                f"Requests are to bring {name}, which no plugin takes. Do not leave its plugin out; "
                "`engine plugins` lists the installed ones."
            )
        options |= needed
    return options


def _load_tokenizer(blueprint: Blueprint) -> PreTrainedTokenizerBase | None:
    options = blueprint.settings.core
    if options.skip_tokenizer_init:
        return None
    template = options.chat_template and chat.read_template(options.chat_template)
    if options.tokenizer:
        tokenizer = load_tokenizer(
            options.tokenizer, trust_remote_code=options.trust_remote_code, cache_dir=options.download_dir
        )
    else:
        tokenizer = blueprint.checkpoint.load_tokenizer()
    if template:
        tokenizer.chat_template = template
    return tokenizer


def _request_handlers(blueprint: Blueprint) -> list[RequestHandler[Any, Any]]:
    host = blueprint.host
    with host.hooks() as hooks:
        handlers = hooks.engine_handle_requests(
            outline=blueprint.outline, plan=blueprint.plan, settings=blueprint.settings, hooks=host.hooks
        )
    return sorted(handlers, key=lambda handler: handler.feature)


def _announce(blueprint: Blueprint, plan: Plan) -> None:
    logger.info("%s", plan)
    for reason in dict.fromkeys(plan.fallbacks.values()):
        names = [name for name, own in plan.fallbacks.items() if own == reason]
        logger.warning("%s %s off, because %s.", " and ".join(names), "are" if names[1:] else "is", reason)
    if skipped := blueprint.skeleton.skipped:
        logger.warning("Skipping %s: only the text model runs.", " and ".join(skipped))
    if plan.dtype == "float16" and blueprint.architecture.overflows_float16:
        logger.warning("%s can overflow float16. Use dtype='bfloat16' or 'float32'.", plan.architecture)
    if blueprint.settings.core.max_model_len is None and plan.max_model_len < plan.model_max_len:
        logger.warning(
            "max_model_len is %d, which is what the KV cache holds; the model could take %d.",
            plan.max_model_len,
            plan.model_max_len,
        )
