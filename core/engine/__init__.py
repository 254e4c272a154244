"""LLM inference for models that are too big for the GPU at hand."""

import importlib
from typing import TYPE_CHECKING

from engine.errors import (
    CheckpointError,
    EngineError,
    InsufficientMemoryError,
    OptionError,
    PluginError,
    RequestError,
    UnsupportedError,
    WorkerError,
)

if TYPE_CHECKING:
    from engine.api.async_llm import AsyncLLM, AsyncLLMEngine
    from engine.api.engine_args import AsyncEngineArgs, EngineArgs, FlexibleArgumentParser
    from engine.api.grammar.params import StructuredOutputsParams
    from engine.api.llm import LLM
    from engine.api.output_stream import OutputStream
    from engine.api.outputs import CompletionOutput, Logprob, RequestOutput
    from engine.api.prompts import PromptType, TextPrompt, TokensPrompt
    from engine.api.sampling_params import RequestOutputKind, SamplingParams
    from engine.api.stats import Histogram, Stats
    from engine.parallel.health import Fault, Health
    from engine.plugin.adapters import LoRARequest
    from engine.plugin.plan import Plan

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "CheckpointError",
    "CompletionOutput",
    "EngineArgs",
    "EngineError",
    "Fault",
    "FlexibleArgumentParser",
    "Health",
    "Histogram",
    "InsufficientMemoryError",
    "LoRARequest",
    "Logprob",
    "OptionError",
    "OutputStream",
    "Plan",
    "PluginError",
    "PromptType",
    "RequestError",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "Stats",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "UnsupportedError",
    "WorkerError",
]

# Imported on first use, because torch takes seconds to load.
_HOMES = {
    "AsyncEngineArgs": "api.engine_args",
    "AsyncLLM": "api.async_llm",
    "AsyncLLMEngine": "api.async_llm",
    "CompletionOutput": "api.outputs",
    "EngineArgs": "api.engine_args",
    "Fault": "parallel.health",
    "FlexibleArgumentParser": "api.engine_args",
    "Health": "parallel.health",
    "Histogram": "api.stats",
    "LLM": "api.llm",
    "LoRARequest": "plugin.adapters",
    "Logprob": "api.outputs",
    "OutputStream": "api.output_stream",
    "Plan": "plugin.plan",
    "PromptType": "api.prompts",
    "RequestOutput": "api.outputs",
    "RequestOutputKind": "api.sampling_params",
    "SamplingParams": "api.sampling_params",
    "Stats": "api.stats",
    "StructuredOutputsParams": "api.grammar.params",
    "TextPrompt": "api.prompts",
    "TokensPrompt": "api.prompts",
}
# Names of vLLM's, each with what to do instead.
_ABSENT = {
    "BeamSearchParams": "There is no beam search; SamplingParams(n=...) gives several completions",
    "GuidedDecodingParams": "Use SamplingParams(structured_outputs=StructuredOutputsParams(...))",
    "LLMEngine": "Use LLM: its stream gives outputs as they come, in place of add_request and step",
    "ModelRegistry": "Add an architecture with a plugin's engine_architectures hook",
    "PoolingParams": "It only generates; for embeddings and scores use another library",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _ABSENT:
            # `from engine import` would replace an AttributeError's message.
            raise ImportError(f"The engine has no {name}. {_ABSENT[name]}.")
        if name not in _HOMES:
            raise AttributeError(f"module 'engine' has no attribute {name!r}")
        return getattr(importlib.import_module(f"engine.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
