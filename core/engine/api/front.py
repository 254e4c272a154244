"""An engine put together: what `LLM`, `AsyncLLM` and the command line share."""

import logging
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

from transformers import PreTrainedTokenizerBase

from engine.api.admission import Admission
from engine.api.generation_config import find_eos_ids, find_suppressed_ids, read_defaults, read_published
from engine.api.grammar.compiler import Compiler
from engine.api.outputs import RequestOutput
from engine.api.prompts import TokensPrompt
from engine.api.recipe import Vocabulary
from engine.api.request import News, Request
from engine.api.stepping.interrupts import interrupts_deferred
from engine.api.stepping.ledger import Deliveries
from engine.api.stepping.loop import Loop
from engine.api.stepping.speculator import Speculator
from engine.api.stepping.turns import Turns
from engine.api.text import chat
from engine.api.text.codec import Codec
from engine.api.text.reasoning import choose_parser
from engine.api.ticketing import Ticketing
from engine.errors import EngineError, OptionError, WorkerError, first_line
from engine.loading.blueprint import Blueprint
from engine.loading.capabilities import PREFIX_CACHING
from engine.loading.core_plugin import create_host
from engine.loading.planner import draw_up_ranks, plan_of
from engine.loading.tokenizers import load_tokenizer
from engine.parallel.crew import Crew
from engine.parallel.launch import Launch
from engine.parallel.supervisor import Supervisor, start_all
from engine.parallel.worker import LocalWorker
from engine.plugin import Plan, RequestHandler, Settings
from engine.plugin.host import PluginHost

logger = logging.getLogger(__name__)
# The snapshot that it starts from, the one that it leaves, and its own.
_STATES_OF_A_CHAT = 3
_PROBE_PAUSE_SECONDS = 0.002
CLOSED = "This engine has been closed. Create a new one."


class Front:
    def __init__(
        self,
        values: Mapping[str, object],
        plugins: Sequence[object] | None,
        default_backend: str,
        expected_arguments: Mapping[str, Iterable[object]] | None = None,
        prepares_grammars: bool = False,
    ) -> None:
        """Preparing for grammars holds the GIL for a while. At the first request, all would wait."""
        plugins = [plugins] if isinstance(plugins, str) else list(plugins or ())
        host = create_host(plugins)
        given = Settings({**_options_for(host, expected_arguments or ()), **values}, host.options)
        usual_backend = "mp" if given.core.parallelism.num_ranks > 1 else default_backend
        backend = {"distributed_executor_backend": given.core.distributed_executor_backend or usual_backend}
        blueprint, *_ = blueprints = draw_up_ranks(host, given.as_values() | backend)
        options, vocab_size = blueprint.settings.core, blueprint.model.vocab_size
        tokenizer = _load_tokenizer(blueprint)
        published = read_published(blueprint.checkpoint)
        eos_ids = find_eos_ids(published, blueprint.checkpoint.config, tokenizer, vocab_size)
        codec = None if tokenizer is None else Codec(tokenizer)
        self.reasoning = choose_parser(options.reasoning_parser, host.list_reasoning_parsers(), tokenizer)
        compiler = Compiler(codec, vocab_size, eos_ids, self.reasoning) if codec else None
        suppressed_ids = find_suppressed_ids(published, vocab_size)
        vocabulary = Vocabulary(vocab_size, eos_ids, codec, suppressed_ids, self.reasoning, compiler)
        defaults = read_defaults(published, options)
        planned = plan_of(blueprints)
        handlers = [request_handlers(blueprint, planned) for _ in range(options.data_parallel_size)]
        self.ticketing = Ticketing(handlers[0])
        for name, known_values in (expected_arguments or {}).items():
            for value in known_values:
                self.ticketing.check({name: value})

        with ExitStack() as cleanup, ThreadPoolExecutor(1) as aside:
            if compiler:
                cleanup.callback(compiler.close)
                if prepares_grammars:
                    aside.submit(compiler.prepare)
            self._supervisors = _start_workers(blueprints, plugins, cleanup)
            self._close_workers = weakref.finalize(self, cleanup.pop_all().close)
        make_speculator = partial(_speculator, blueprint)
        self.loop = loop = Loop(self._supervisors, options, vocab_size, handlers, make_speculator)
        _announce(blueprint, self.plan)
        self.admission = Admission(lambda: loop.plan, options, vocabulary, defaults, self.ticketing)
        self._turns = Turns()
        self._is_closed = False

    @property
    def plan(self) -> Plan:
        return self.loop.plan

    def render_chat(self, messages: chat.Conversation, **arguments: Any) -> TokensPrompt:
        text, stage = chat.render_turn(self.admission.codec.tokenizer, self.reasoning, messages, **arguments)
        prompt: TokensPrompt = {"prompt": text, "prompt_token_ids": self.admission.tokenize_chat(text)}
        return {**prompt, "thinking_stage": stage} if stage else prompt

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
        """Run one step. If that cannot be done, every request gets the error."""
        with self._turns.exclusive():
            try:
                self._check_open()
                deliver(self.loop.step(are_readers_free))
            except EngineError as error:
                deliver(self.loop.fail_all(error))
            except BaseException as error:
                failure = WorkerError(f"A step failed with {type(error).__name__}: {first_line(error)}")
                failure.__cause__ = error
                deliver(self.loop.fail_all(failure))
                if not isinstance(error, Exception):
                    raise

    def check_workers(self, *, anew: bool = False) -> None:
        """Notice a worker that was lost while it had nothing to do."""
        with self._turns.exclusive():
            self._check_open()
            self.loop.probe_workers(anew)

    def read_counters(self) -> Mapping[str, int]:
        self.check_workers(anew=True)
        while self.loop.is_probing:
            # Steps go on meanwhile, or one frozen replica would hold up the others.
            time.sleep(_PROBE_PAUSE_SECONDS)
            with self._turns.exclusive():
                self._check_open()
                self.loop.await_probes()
        return self.loop.counters

    def interrupt(self) -> None:
        """Stop a thread that is waiting for workers. `close` must follow."""
        self._is_closed = True
        for supervisor in self._supervisors:
            supervisor.interrupt()

    def close(self) -> None:
        self.interrupt()
        with self._turns.exclusive():
            self._close_workers()

    def _check_open(self) -> None:
        if self._is_closed or not self._close_workers.alive:
            raise EngineError(CLOSED)


def deliver_directly(deliveries: Deliveries) -> None:
    for request, news in deliveries:
        request.sink(news)


def _start_workers(
    blueprints: Sequence[Blueprint], plugins: Sequence[object], cleanup: ExitStack
) -> list[Supervisor]:
    first, options = blueprints[0], blueprints[0].settings.core
    if options.distributed_executor_backend == "uni":
        supervisors = [Supervisor(partial(LocalWorker, first), options.max_worker_restarts)]
    else:
        launch = Launch(blueprints, plugins)
        cleanup.callback(launch.close)
        supervisors = [
            Supervisor(
                partial(Crew, launch, replica), options.max_worker_restarts, launch.name_replica(replica)
            )
            for replica in range(options.data_parallel_size)
        ]
    for supervisor in supervisors:
        cleanup.callback(supervisor.close)
    for blueprint in filter(None, (first, first.draft_model)):
        blueprint.checkpoint.fetch()
    start_all(supervisors)
    return supervisors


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
    if options.tokenizer or options.tokenizer_revision not in (None, options.revision):
        tokenizer = load_tokenizer(
            options.tokenizer or options.model,
            trust_remote_code=options.trust_remote_code,
            cache_dir=options.download_dir,
            revision=options.tokenizer_revision,
        )
    else:
        tokenizer = blueprint.checkpoint.load_tokenizer()
    if template:
        tokenizer.chat_template = template
    return tokenizer


def request_handlers(blueprint: Blueprint, plan: Plan) -> list[RequestHandler[Any, Any]]:
    host = blueprint.host
    with host.hooks() as hooks:
        handlers = hooks.engine_handle_requests(
            outline=blueprint.outline.whole, plan=plan, settings=blueprint.settings, hooks=host.hooks
        )
    return sorted(handlers, key=lambda handler: handler.feature)


def _speculator(blueprint: Blueprint) -> Speculator | None:
    speculation, small = blueprint.fitter.speculation, blueprint.draft_model
    return Speculator(speculation, small.plan if small else None) if speculation else None


def _announce(blueprint: Blueprint, plan: Plan) -> None:
    logger.info("%s", plan)
    for reason in dict.fromkeys(plan.fallbacks.values()):
        names = [name for name, own in plan.fallbacks.items() if own == reason]
        logger.warning("%s %s off, because %s.", " and ".join(names), "are" if names[1:] else "is", reason)
    if PREFIX_CACHING.name in plan.features and 0 < plan.num_states < _STATES_OF_A_CHAT:
        logger.warning(
            "With num_state_slots=%d, a conversation's turns compute it again. Set %d or more.",
            *(plan.num_states, _STATES_OF_A_CHAT),
        )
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
