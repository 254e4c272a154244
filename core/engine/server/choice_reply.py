"""A reply as a list of choices: the shape of OpenAI's completions and chat completions."""

from abc import abstractmethod
from typing import Any, ClassVar

from pydantic_core import to_json

from engine.api.outputs import CompletionOutput, RequestOutput
from engine.api.sampling_params import SamplingParams
from engine.server.bodies import Generation, StreamOptions
from engine.server.errors import ApiError
from engine.server.reply import Reply, write_event
from engine.server.service import Service

_DONE = b"data: [DONE]\n\n"


class ChoiceReply(Reply):
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, service: Service, body: Generation, params: SamplingParams, num_prompts: int) -> None:
        super().__init__(service, body, params, num_prompts)
        self._options, self._has_written = body.stream_options or StreamOptions(), False

    @abstractmethod
    def write_choices(self, output: RequestOutput, completion: CompletionOutput) -> list[dict[str, Any]]:
        """One for a whole completion. For a delta, one for each chunk that it makes."""

    def write_extras(self, output: RequestOutput) -> dict[str, Any]:
        """What goes beside the choices of a whole reply, or of a stream's first chunk."""
        return {}

    def write_usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self.num_prompt_tokens,
            "completion_tokens": self.num_output_tokens,
            "total_tokens": self.num_prompt_tokens + self.num_output_tokens,
            "prompt_tokens_details": {"cached_tokens": self.num_cached_tokens},
        }

    def write_whole(self, outputs: list[RequestOutput]) -> bytes:
        # One by one, because the serializer holds the GIL.
        choices = [
            to_json(choice)
            for output in outputs
            for completion in output.outputs
            for choice in self.write_choices(output, completion)
        ]
        rest = to_json({**self._head(), "usage": self.write_usage(), **self.write_extras(outputs[0])})
        return b'%b,"choices":[%b]}' % (rest.removesuffix(b"}"), b",".join(choices))

    def write_delta(self, output: RequestOutput) -> bytes:
        events = []
        for completion in output.outputs:
            for choice in self.write_choices(output, completion):
                chunk = self._head() if self._has_written else self._head() | self.write_extras(output)
                chunk["choices"], self._has_written = [choice], True
                if self._options.include_usage:
                    chunk["usage"] = self.write_usage() if self._options.continuous_usage_stats else None
                events.append(write_event(chunk))
        return b"".join(events)

    def write_ending(self) -> bytes:
        if not self._options.include_usage:
            return _DONE
        return write_event({**self._head(), "choices": [], "usage": self.write_usage()}) + _DONE

    def write_failure(self, error: ApiError) -> bytes:
        return write_event(error.as_dict()) + _DONE

    def _head(self) -> dict[str, Any]:
        kind = self.chunk_object if self.is_streamed else self.whole_object
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model}
