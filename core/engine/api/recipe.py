"""Sampling parameters, checked against one model and put into the form that each step needs."""

import struct
from array import array
from collections import defaultdict
from dataclasses import dataclass, replace

from engine.api.grammar.compiler import Compiler, Grammar
from engine.api.prompts import ThinkingStage
from engine.api.sampling_params import GREEDY_BELOW, RequestOutputKind, SamplingParams
from engine.api.text.codec import Codec
from engine.api.text.reasoning import ReasoningSplitter
from engine.api.text.text_stream import TextStream
from engine.api.text.transcript import Transcript
from engine.errors import RequestError
from engine.plugin import CoreOptions, ReasoningParser

# Far past any effect, and safely inside float32.
_HUGE, _TINY = 1e15, 1e-15


@dataclass(frozen=True)
class Vocabulary:
    size: int
    eos_ids: frozenset[int]
    codec: Codec | None
    suppressed_ids: frozenset[int] = frozenset()
    """The publisher says that these must not be generated."""
    reasoning: ReasoningParser | None = None
    compiler: Compiler | None = None


class Recipe:
    """All the requests of a call that share parameters share one."""

    def __init__(
        self,
        params: SamplingParams,
        kind: RequestOutputKind,
        grammar: Grammar | None,
        vocabulary: Vocabulary,
        options: CoreOptions,
    ) -> None:
        self.params, self.kind, self.vocab_size = params, kind, vocabulary.size
        self.codec = vocabulary.codec if params.detokenize else None
        _check_token_ids(params, vocabulary.size)
        if (params.stop or params.bad_words or params.structured_outputs) and vocabulary.codec is None:
            raise RequestError(
                "stop, bad_words and structured_outputs need a tokenizer, "
                "which skip_tokenizer_init=True leaves out."
            )

        self.eos_ids = frozenset() if params.ignore_eos else vocabulary.eos_ids
        self.message_end_ids = vocabulary.eos_ids
        self.stop_ids = self.eos_ids | set(params.stop_token_ids)

        self.num_logprobs = _count_logprobs("logprobs", params.logprobs, vocabulary.size, options)
        if self.num_logprobs is None and params.logprob_token_ids:
            self.num_logprobs = 0
        self.num_prompt_logprobs = _count_logprobs(
            "prompt_logprobs", params.prompt_logprobs, vocabulary.size, options
        )

        # Filters that leave one token mean greedy, down to how ties break, unless their effect is reported.
        reports_filters = self.num_logprobs is not None and options.logprobs_mode.startswith("processed")
        leaves_one = params.top_k == 1 or params.top_p * vocabulary.size <= 1
        if params.temperature < GREEDY_BELOW or (leaves_one and not reports_filters):
            knobs = 0.0, 0.0, 1.0, 0
        else:
            top_k = params.top_k if 0 < params.top_k < vocabulary.size else 0
            knobs = (
                min(params.temperature, _HUGE),
                params.min_p,
                max(params.top_p, _TINY),
                top_k,
            )
        self.knobs = struct.pack("=fffi", *knobs)
        """The start of a `KNOBS` record."""

        self.allowed_ids = array("i", sorted(set(params.allowed_token_ids or ())))
        self.bias_ids = array("i", (params.logit_bias or {}).keys())
        self.bias_values = array(
            "f", [min(max(bias, -_HUGE), _HUGE) for bias in (params.logit_bias or {}).values()]
        )
        self.repetition_penalty = min(max(params.repetition_penalty, _TINY), _HUGE)
        self.early_bans = array("i", vocabulary.eos_ids | self.stop_ids if params.min_tokens else ())
        self.bans_after = _tokenize_bad_words(params.bad_words, vocabulary)
        """The tokens that would complete a bad word, by the tokens that come before them in it."""
        if vocabulary.suppressed_ids and not self.allowed_ids:
            self.bans_after.setdefault((), array("i")).extend(vocabulary.suppressed_ids)
        self.ban_context_lengths = sorted({len(context) for context in self.bans_after})
        if self.allowed_ids and not set(self.allowed_ids).difference(
            self.early_bans, self.bans_after.get((), ())
        ):
            raise RequestError(
                "bad_words and min_tokens rule out every one of the allowed_token_ids. Allow more."
            )

        self.counts_tokens = bool(params.presence_penalty or params.frequency_penalty)
        penalizes = self.counts_tokens or params.repetition_penalty != 1
        self.edits_logits = penalizes or any(
            (self.allowed_ids, self.bias_ids, self.early_bans, self.bans_after)
        )

        self.grammar = grammar
        separates = bool(grammar) if params.separate_reasoning is None else params.separate_reasoning
        self._reasoning = vocabulary.reasoning if separates else None
        # Under a grammar, the guide tells where a call begins.
        if self._reasoning and (grammar or not _expects_calls(params, self._reasoning)):
            self._reasoning = replace(self._reasoning, call_opener=None)
        self._kept_ids, self._marker_tokens = _find_kept_tokens(params, self._reasoning, self.codec)
        self.heeds_thinking = bool(vocabulary.reasoning and (separates or grammar))

    def start_transcript(self, thinking: ThinkingStage | None) -> Transcript | None:
        if self.codec is None:
            return None
        params, parser = self.params, self._reasoning
        stream = TextStream(
            self.codec,
            params.skip_special_tokens,
            params.stop,
            params.include_stop_str_in_output,
            self._kept_ids,
        )
        splitter = ReasoningSplitter(parser, thinking == "open", self._marker_tokens) if parser else None
        return Transcript(stream, splitter, is_guided=self.grammar is not None)


def _expects_calls(params: SamplingParams, reasoning: ReasoningParser) -> bool:
    return (reasoning.call_opener or "").strip() in params.keep_special_tokens


def _find_kept_tokens(
    params: SamplingParams, reasoning: ReasoningParser | None, codec: Codec | None
) -> tuple[set[int], set[str]]:
    """The ids of the special tokens to decode, and the texts of those that only mark the thinking."""
    if codec is None or not params.skip_special_tokens:
        return set(), set()
    special = codec.special_tokens
    asked = special.keys() & params.keep_special_tokens
    marking = codec.special_tokens_in(reasoning.opener + reasoning.closer) if reasoning else frozenset()
    return {special[token] for token in asked | marking}, set(marking - asked)


def _check_token_ids(params: SamplingParams, vocab_size: int) -> None:
    for name in ("stop_token_ids", "logprob_token_ids", "allowed_token_ids", "logit_bias"):
        if (highest := max(getattr(params, name) or [0])) >= vocab_size:
            raise RequestError(f"{name} has token id {highest}, but the model's ids end at {vocab_size - 1}.")


def _count_logprobs(name: str, asked: int | None, vocab_size: int, options: CoreOptions) -> int | None:
    if asked is None:
        return None
    count = vocab_size if asked == -1 else min(asked, vocab_size)
    if 0 <= options.max_logprobs < count:
        raise RequestError(
            f"{name}: {count} alternatives for each token are more than the engine's "
            f"max_logprobs={options.max_logprobs}. Ask for fewer, or raise that."
        )
    return count


def _tokenize_bad_words(words: list[str], vocabulary: Vocabulary) -> "dict[tuple[int, ...], array[int]]":
    if vocabulary.codec is None:
        return {}
    bans: defaultdict[tuple[int, ...], array[int]] = defaultdict(lambda: array("i"))
    # A word has other tokens after a space than at the start of a line.
    spellings = [space + (word.lstrip() or word) for word in words for space in ("", " ")]
    for token_ids in vocabulary.codec.encode(spellings, add_special_tokens=False):
        if token_ids and token_ids[-1] < vocabulary.size:
            bans[tuple(token_ids[:-1])].append(token_ids[-1])
    return dict(bans)
