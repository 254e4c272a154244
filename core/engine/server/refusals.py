"""Fields of other servers that would change a result, and that this one cannot honour."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from engine.api.sampling_params import REFUSED_PARAMETERS, is_idle_best_of
from engine.server.errors import ApiError

# Front ends send their empty fields.
_EMPTY: Sequence[object] = None, False, "", [], {}
TEXT_ONLY = "this engine takes and makes text only"
STATELESS = "this server stores nothing, so send the whole conversation each time"


class Refusal(NamedTuple):
    advice: str
    harmless: Sequence[object] = _EMPTY
    """The values that ask for nothing."""


def unless(advice: str, *usual: object) -> Refusal:
    return Refusal(advice, (*_EMPTY, *usual))


COMPACTION = Refusal("shorten the conversation in the client")
OF_EVERY_API = {
    **{name: Refusal(advice) for name, advice in REFUSED_PARAMETERS.items()},
    # OpenAI's.
    "audio": Refusal(TEXT_ONLY),
    "modalities": unless(TEXT_ONLY, ["text"]),
    "functions": Refusal("tools has taken its place"),
    "function_call": unless("tool_choice has taken its place", "auto", "none"),
    "moderation": Refusal("check the texts in the client"),
    "suffix": Refusal("write the model's fill-in-the-middle tokens into the prompt"),
    "web_search_options": Refusal("send the search as one of the tools", harmless=[None]),
    # vLLM's.
    "prompt_embeds": Refusal("send text or token ids"),
    "repetition_detection": Refusal("repetition_penalty discourages repeats"),
    "structural_tag": Refusal("structured_outputs takes a grammar"),
}
OF_SINGLE_REPLIES = {
    **OF_EVERY_API,
    **{
        name: Refusal(f"this API has no place for {name}, but /v1/chat/completions has")
        for name in ("logprobs", "top_logprobs", "prompt_logprobs", "logprob_token_ids")
    },
    "n": unless("this API has no place for several choices, but /v1/chat/completions has", 1),
}


def check_fields(body: Mapping[str, Any], refusals: Mapping[str, Refusal]) -> None:
    """A name with a dot is that of a field within a field."""
    for name, refusal in refusals.items():
        outer, _, inner = name.partition(".")
        if (value := body.get(outer)) is not None:
            if inner:
                value = value.get(inner) if isinstance(value, dict) else None
            if value not in refusal.harmless and not is_idle_best_of(name, body):
                raise ApiError(f"{name} is not supported: {refusal.advice}.", param=outer)
