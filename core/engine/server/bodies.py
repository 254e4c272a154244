"""What clients send. Unknown fields are ignored, but those that would change a result are refused."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    StrictInt,
    TypeAdapter,
    ValidationError,
    WrapValidator,
    model_validator,
)
from pydantic_core.core_schema import ValidatorFunctionWrapHandler

from engine.api.grammar.params import OLDER_SPELLINGS, StructuredOutputsParams
from engine.api.sampling_params import SamplingParams
from engine.server.errors import ApiError
from engine.server.refusals import OF_EVERY_API, TEXT_ONLY, Refusal, check_fields

MAX_N = 1024
MAX_TOOLS = 1024
MAX_PHRASE_CHARACTERS = 1024
MAX_ITEMS = {
    "stop": 64,
    "keep_special_tokens": 1024,
    "bad_words": 1024,
    "stop_token_ids": 4096,
    "logit_bias": 2**16,
    "allowed_token_ids": 2**19,
}

# These go to `SamplingParams` as they are, which checks them as it does for Python.
_SAMPLING = SamplingParams.model_fields.keys() - {"logprobs", "detokenize", "output_kind"}
TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]
Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True)]


def _describe_sampling(schema: dict[str, Any]) -> None:
    fields = SamplingParams.model_json_schema()["properties"]
    # In place, because a reference would lead out of this schema.
    fields["structured_outputs"] = TypeAdapter(StructuredOutputsParams).json_schema()
    # Their defaults are the model's.
    schema["properties"] |= {
        name: {key: value for key, value in fields[name].items() if key != "default"}
        for name in sorted(_SAMPLING)
    }


def one_of(forms: str) -> WrapValidator:
    """For a union, of which pydantic would tell only why the value is not its first form."""

    def explain(value: object, validate: ValidatorFunctionWrapHandler) -> object:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError(f"should be {forms}") from None

    return WrapValidator(explain)


def _read_message(message: dict[str, Any]) -> dict[str, Any]:
    """Templates would pass over these parts of it without a word."""
    if message.get("function_call") or message.get("role") == "function":
        raise ValueError("the older function calls are not supported: send tool_calls, and the role 'tool'")
    if message.get("audio"):
        raise ValueError(f"audio is not supported: {TEXT_ONLY}")
    is_refusal = message.get("refusal") and not message.get("content")
    return message | {"content": message["refusal"]} if is_refusal else message


ChatMessages = Annotated[
    list[Annotated[dict[str, Any], AfterValidator(_read_message)]], Field(fail_fast=True)
]


class Body(BaseModel):
    model: str | None = None
    """The base model or an adapter, as listed in /v1/models."""

    model_config = ConfigDict(use_attribute_docstrings=True)


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(BaseModel):
    json_schema: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"] | None = None
    json_schema: NamedSchema | None = None
    bare_schema: dict[str, Any] | None = Field(None, alias="schema")
    """llama.cpp's place for it."""

    def as_constraint(self) -> dict[str, Any] | None:
        schema = self.json_schema.json_schema if self.json_schema else self.bare_schema
        if self.type == "json_object" and not schema:
            return {"json_object": True}
        if self.type == "text" or not (self.type or self.json_schema or schema):
            return None
        if schema is None:
            raise ApiError("A format of type json_schema needs its schema.", param="response_format")
        return {"json": schema}


class Function(BaseModel):
    name: Annotated[str, Field(min_length=1, max_length=256)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class FunctionTool(BaseModel):
    type: Literal["function"] = "function"
    function: Function

    def for_template(self) -> dict[str, Any]:
        """With every key that templates read, and no other."""
        parameters = self.function.parameters or {"type": "object", "properties": {}}
        function = {"name": self.function.name, "description": self.function.description or ""}
        return {"type": "function", "function": {**function, "parameters": parameters}}


class Generation(Body):
    model_config = ConfigDict(extra="allow", json_schema_extra=_describe_sampling)
    refusals: ClassVar[Mapping[str, Refusal]] = OF_EVERY_API

    stream: bool | None = None
    stream_options: StreamOptions | None = None
    request_id: Annotated[str, Field(max_length=256)] | None = None
    """Goes into the reply's id. It need not be unique."""
    max_completion_tokens: int | None = None
    response_format: ResponseFormat | None = None
    cache_salt: Annotated[str, Field(max_length=1024)] | None = None
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None
    """Keep this many of the prompt's tokens. -1 leaves room for the output, up to half of the context."""
    truncation_side: Literal["left", "right"] | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, body: object) -> object:
        if isinstance(body, dict):
            check_fields(body, cls.refusals)
        return body

    def sampling_values(self) -> dict[str, Any]:
        extra = self.model_extra or {}
        values = {name: extra[name] for name in _SAMPLING if extra.get(name) is not None}
        if self.max_completion_tokens is not None:
            values["max_tokens"] = self.max_completion_tokens
        values["structured_outputs"] = self._find_constraint(extra)
        for name, limit in MAX_ITEMS.items():
            if isinstance(given := values.get(name), list | dict) and len(given) > limit:
                raise ApiError(f"{name} has {len(given):,} entries, and the limit is {limit:,}.", param=name)
        for name in values.keys() & {"stop", "bad_words"}:
            phrases = values[name] if isinstance(values[name], list) else [values[name]]
            if any(isinstance(each, str) and len(each) > MAX_PHRASE_CHARACTERS for each in phrases):
                raise ApiError(f"{name} has more than {MAX_PHRASE_CHARACTERS} characters in one.", param=name)
            # Front ends send their empty fields.
            values[name] = [each for each in phrases if each != ""]
        if isinstance(values.get("logit_bias"), str):
            raise ApiError("logit_bias should be an object, from token ids to numbers.", param="logit_bias")
        return values

    def _find_constraint(self, extra: Mapping[str, Any]) -> object:
        """Beside `response_format`, `structured_outputs` may still say how to write the JSON."""
        # Front ends send their empty fields.
        constraints = {name: {kind: extra[name]} for name, kind in OLDER_SPELLINGS.items() if extra.get(name)}
        if formatted := self.response_format and self.response_format.as_constraint():
            constraints["response_format"] = formatted
        if len(constraints) > 1:
            raise ApiError(f"{' and '.join(constraints)} each constrain the answer. Send one.")
        own = extra.get("structured_outputs") or None
        for name, constraint in constraints.items():
            if not isinstance(own := own or {}, dict) or any(own.get(kind) for kind in constraint):
                raise ApiError(f"{name} and structured_outputs each constrain the answer. Send one.")
            own = {"whitespace_pattern": extra.get("guided_whitespace_pattern")} | own | constraint
        return own


class Conversation(Body):
    messages: ChatMessages
    tools: Annotated[list[FunctionTool], Field(fail_fast=True, max_length=MAX_TOOLS)] | None = None
    documents: Objects | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    chat_template: Annotated[Any, Field(description="Refused.")] = None

    def template_variables(self) -> dict[str, Any]:
        variables: dict[str, Any] = {} if self.documents is None else {"documents": self.documents}
        if effort := self.reasoning_effort:
            variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        variables |= self.chat_template_kwargs or {}
        # A template is a program, which could run for ever.
        if self.chat_template or "chat_template" in variables:
            message = "A request cannot bring a chat_template. Start the server with --chat-template."
            raise ApiError(message, param="chat_template")
        return variables


class ChatBody(Generation, Conversation):
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=-1)] | None = None
    tool_choice: str | dict[str, Any] | None = None
    """One of "auto", "none", "required"; a function; or the allowed ones."""
    parallel_tool_calls: bool | None = None
    include_reasoning: bool | None = None
    echo: Literal[False] | None = None


class CompletionBody(Generation):
    prompt: Annotated[
        str
        | Annotated[list[str], Field(fail_fast=True, min_length=1)]
        | Annotated[TokenIds, Field(min_length=1)]
        | Annotated[list[TokenIds], Field(fail_fast=True, min_length=1)],
        Field(union_mode="left_to_right"),
        one_of("a string, a list of token ids, or a list of several of either"),
    ]
    echo: bool | None = None
    logprobs: int | None = None
    add_special_tokens: bool | None = None
