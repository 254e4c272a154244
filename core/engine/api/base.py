"""What `LLM` and `AsyncLLM` have in common."""

from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeAlias

from transformers import PreTrainedTokenizerBase

from engine.api.engine_args import EngineArgs
from engine.api.front import Front
from engine.api.prompts import TokensPrompt
from engine.api.sampling_params import SamplingParams
from engine.api.stats import Stats
from engine.api.text.chat import Conversation
from engine.errors import OptionError
from engine.parallel.health import Health
from engine.plugin import LoRARequest, Plan

AdapterPerPrompt: TypeAlias = LoRARequest | Sequence[LoRARequest | None] | None


class BaseLLM:
    _front: Front

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        if engine_args.model is None:
            raise OptionError("There is no default model. Name one with model= or --model.")
        # vLLM's asynchronous scripts pass this. Only the server logs requests.
        return cls(**{n: v for n, v in vars(engine_args).items() if v or n != "enable_log_requests"})

    @property
    def plan(self) -> Plan:
        """What runs, and where the memory went."""
        return self._front.plan

    def get_tokenizer(self) -> PreTrainedTokenizerBase:
        return self._front.admission.codec.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call without parameters uses: those of the model's generation_config.json."""
        # Unlike a clone, this remembers which fields the model has set.
        return self._front.admission.defaults.model_copy(deep=True)

    def get_counters(self) -> Mapping[str, int]:
        """What plugins have counted, such as `streamed_bytes`. This waits for the step in flight."""
        return self._front.read_counters()

    def get_stats(self) -> Stats:
        """Counts of tokens and requests, and their latencies. This never waits."""
        return self._front.loop.read_stats()

    def get_health(self) -> Health:
        """Whether a worker is serving, and what became of earlier ones. This never waits."""
        return self._front.loop.health

    def render_chat(
        self,
        messages: Conversation,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> TokensPrompt:
        """A conversation as a prompt. It ends with the assistant's cue, unless the last message goes on."""
        return self._front.render_chat(
            messages,
            chat_template=chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
        )


def front_of(llm: BaseLLM) -> Front:
    """For the server, which needs more of an engine than users are promised."""
    return llm._front
