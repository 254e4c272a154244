"""The engine, for scripts."""

import os
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from typing import Any, Literal, Self

from engine.api.admission import ParamsPerPrompt, naming_prompt
from engine.api.base import AdapterPerPrompt, BaseLLM
from engine.api.front import Front
from engine.api.outputs import RequestOutput
from engine.api.progress import with_progress
from engine.api.prompts import Prompts, as_batch
from engine.api.sampling_params import RequestOutputKind
from engine.api.text.chat import Conversation, as_conversations
from engine.errors import RequestError


class LLM(BaseLLM):
    """A loaded model. Its options are the flags of `engine generate --help`, with underscores.

    Calls from several threads share steps. After a bad prompt or Ctrl-C it goes on working.
    """

    def __init__(
        self, model: str | os.PathLike[str], *, plugins: Sequence[object] | None = None, **options: Any
    ) -> None:
        self._front = Front({"model": model, **options}, plugins, default_backend="uni")

    def generate(
        self,
        prompts: Prompts,
        sampling_params: ParamsPerPrompt = None,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: AdapterPerPrompt = None,
        **plugin_arguments: object,
    ) -> list[RequestOutput]:
        """One output per prompt, in order. A bad prompt raises `RequestError` before anything runs.

        Like `lora_request`, a plugin's argument is one value for all prompts, or a list with one for each.
        """
        batch, arguments = as_batch(prompts), {"lora_request": lora_request, **plugin_arguments}
        requests = self._front.admission.admit(
            batch, sampling_params, default_kind=None, plugin_arguments=arguments
        )
        with closing(self._front.run(requests)) as outputs:
            return sorted(
                with_progress(outputs, len(batch), use_tqdm), key=lambda output: output.prompt_index
            )

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: ParamsPerPrompt = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: AdapterPerPrompt = None,
        *,
        chat_template: str | None = None,
        chat_template_content_format: Literal["auto", "string"] = "auto",
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **plugin_arguments: object,
    ) -> list[RequestOutput]:
        """`generate`, for one conversation or a list of them."""
        if chat_template_content_format not in ("auto", "string"):
            raise RequestError(
                f"chat_template_content_format={chat_template_content_format!r:.60} is not supported: "
                "templates get each message's content as a string. Leave it out."
            )
        conversations, prompts = as_conversations(messages), []
        for index, conversation in enumerate(conversations):
            with naming_prompt(index, len(conversations)):
                prompt = self.render_chat(
                    conversation,
                    chat_template=chat_template,
                    add_generation_prompt=add_generation_prompt,
                    continue_final_message=continue_final_message,
                    tools=tools,
                    chat_template_kwargs=chat_template_kwargs,
                )
            prompts.append(prompt)
        return self.generate(
            prompts, sampling_params, use_tqdm=use_tqdm, lora_request=lora_request, **plugin_arguments
        )

    def stream(
        self,
        prompts: Prompts,
        sampling_params: ParamsPerPrompt = None,
        *,
        lora_request: AdapterPerPrompt = None,
        **plugin_arguments: object,
    ) -> Generator[RequestOutput, None, None]:
        """Outputs holding only what is new, as it comes. Closing the stream aborts what is unfinished."""
        requests = self._front.admission.admit(
            as_batch(prompts),
            sampling_params,
            default_kind=RequestOutputKind.DELTA,
            plugin_arguments={"lora_request": lora_request, **plugin_arguments},
        )
        return self._front.run(requests)

    def reset_prefix_cache(self) -> bool:
        """Forget all cached prefixes. It always succeeds, and returns True as vLLM then does."""
        self._front.loop.reset_prefix_cache()
        return True

    def close(self) -> None:
        """Free the device, and end the worker's process if it has one."""
        self._front.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
