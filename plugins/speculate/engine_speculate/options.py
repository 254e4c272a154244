"""The plugin's options and its feature. Keys are vLLM's wherever it has them."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, ValidationError, field_validator, model_validator

from engine.plugin import Feature, OptionError, Options, Requirement, traits
from engine.plugin.options import AnyCase, Text, Tokens, decode_json, explain

_KEYS_OF_ONE_METHOD = {
    "ngram": {"prompt_lookup_min", "prompt_lookup_max"},
    "draft_model": {"model", "revision", "quantization", "max_model_len", "draft_tensor_parallel_size"},
    "self": {"bits"},
}
# vLLM once took these beside the other options.
_OLDER_OPTIONS = {
    "speculative_model": "model",
    "speculative_model_quantization": "quantization",
    "speculative_max_model_len": "max_model_len",
    "speculative_disable_by_batch_size": "disable_by_batch_size",
    "speculative_draft_tensor_parallel_size": "draft_tensor_parallel_size",
    "num_speculative_tokens": "num_speculative_tokens",
    "ngram_prompt_lookup_max": "prompt_lookup_max",
    "ngram_prompt_lookup_min": "prompt_lookup_min",
}
_SHORTEST_MATCH, _LONGEST_MATCH = 2, 8
FEWEST_BITS, MOST_BITS = 3, 8


class SpeculativeConfig(Options):
    method: Annotated[Literal["ngram", "draft_model", "self"], AnyCase]
    num_speculative_tokens: int = Field(31, ge=1, le=127)
    """The longest draft. With the token before it, the default fills a graph."""
    adaptive: bool = True
    disable_by_batch_size: PositiveInt | None = None

    prompt_lookup_min: int | None = Field(None, ge=1, le=64)
    prompt_lookup_max: int | None = Field(None, ge=1, le=64)

    model: Text | None = None
    revision: Text | None = None
    quantization: Text | None = None
    max_model_len: Tokens | None = None
    draft_tensor_parallel_size: PositiveInt = 1
    """Without effect: the first rank holds the draft model."""

    bits: int | None = Field(None, ge=FEWEST_BITS, le=MOST_BITS)
    """If unset, the most that fit."""

    @property
    def match_lengths(self) -> range:
        longest = self.prompt_lookup_max or max(self.prompt_lookup_min or 0, _LONGEST_MATCH)
        return range(self.prompt_lookup_min or min(longest, _SHORTEST_MATCH), longest + 1)

    @model_validator(mode="before")
    @classmethod
    def _infer_method(cls, entries: Mapping[str, Any]) -> Mapping[str, Any]:
        entries = {key: value for key, value in entries.items() if value is not None}
        if str(entries.get("model")).lower() in ("ngram", "[ngram]"):
            del entries["model"]
            return {"method": "ngram", **entries}
        return {"method": "draft_model", **entries} if "model" in entries else entries

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        for method, keys in _KEYS_OF_ONE_METHOD.items():
            if method != self.method and (foreign := sorted(keys & self.model_fields_set)):
                raise ValueError(f"{foreign[0]} is for method {method!r}, not {self.method!r}. Leave it out")
        if self.method == "draft_model" and not self.model:
            raise ValueError("method 'draft_model' needs a model: a folder, a GGUF file or a hub name")
        if not self.match_lengths:
            raise ValueError("prompt_lookup_min should not be above prompt_lookup_max")
        return self


class SpeculateOptions(Options):
    speculative_config: SpeculativeConfig | None = None
    """Verify drafted tokens, many a step: {"method": "ngram"}, {"method": "self"} or {"model": NAME}."""

    @classmethod
    def respell(cls, values: Mapping[str, object]) -> Mapping[str, object]:
        older = {key: values[name] for name, key in _OLDER_OPTIONS.items() if name in values}
        older = {key: value for key, value in older.items() if value is not None}
        if older and (values.get("speculative_config") or "model" not in older):
            name, key = next((name, key) for name, key in _OLDER_OPTIONS.items() if key in older)
            raise OptionError(f"{name} belongs in speculative_config, as {key!r}, with a method or a model.")
        others = {name: value for name, value in values.items() if name not in _OLDER_OPTIONS}
        return others | ({"speculative_config": older} if older else {})

    @field_validator("speculative_config", mode="before")
    @classmethod
    def _name_the_key(cls, value: object) -> SpeculativeConfig:
        try:
            entries = decode_json(value)
        except ValueError:
            entries = None
        if not isinstance(entries, Mapping):
            raise ValueError('should be a JSON object, such as {"method": "ngram"}')
        try:
            return SpeculativeConfig.model_validate(entries)
        except ValidationError as error:
            hidden = {str(problem["loc"][0]) for problem in error.errors() if problem["loc"]}
            # The whole value is shown after this.
            raise ValueError(explain(error, secret=hidden).removesuffix(".")) from None


SPECULATION = Feature(
    name="speculation",
    traits=frozenset(
        {traits.GRAPH_SAFE, traits.REPLAY_SAFE, traits.PREFIX_SAFE, traits.SPLITTABLE, traits.REPLICA_SAFE}
    ),
    requires=(Requirement(traits.REWINDABLE, ("model",), "a rejected token must leave no trace"),),
    wanted=lambda settings: settings[SpeculateOptions].speculative_config is not None,
    optional=True,
)
