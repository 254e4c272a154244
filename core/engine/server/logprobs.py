"""Logprobs in the shapes of OpenAI's two APIs, and in vLLM's for prompts."""

import codecs
from collections.abc import Sequence
from typing import Any

from engine.api.outputs import Logprob, PositionLogprobs
from engine.api.sampling_params import SamplingParams
from engine.api.text.codec import Codec

_LOWEST = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON lacks."""


class LogprobWriter:
    def __init__(self, codec: Codec | None, params: SamplingParams, names_by_id: bool) -> None:
        self._codec, self._params = codec, params
        self._names_by_id = names_by_id or codec is None

    def for_chat(self, token_ids: Sequence[int], positions: Sequence[PositionLogprobs]) -> dict[str, Any]:
        count, asked = self._params.logprobs or 0, self._params.logprob_token_ids or ()
        content = []
        for token_id, position in zip(token_ids, positions, strict=True):
            ranked = _by_rank(position)
            top = ranked if count == -1 else ranked[:count] + [e for e in ranked[count:] if e[0] in asked]
            alternatives = [self._entry(*each) for each in top]
            content.append({**self._entry(token_id, position[token_id]), "top_logprobs": alternatives})
        return {"content": content}

    def for_completion(
        self, token_ids: Sequence[int], positions: Sequence[PositionLogprobs | None], offsets: list[int]
    ) -> dict[str, Any]:
        return {
            "tokens": [self._name(token_id) for token_id in token_ids],
            "token_logprobs": [
                position and _value(position[token_id])
                for token_id, position in zip(token_ids, positions, strict=True)
            ],
            "top_logprobs": [position and self._by_name(position) for position in positions],
            "text_offset": offsets,
        }

    def _by_name(self, position: PositionLogprobs) -> dict[str, float]:
        """Of two tokens that read alike, the likelier stays: evaluation harnesses look for the best."""
        values: dict[str, float] = {}
        for token_id, logprob in _by_rank(position):
            values.setdefault(self._name(token_id), _value(logprob))
        return values

    def _entry(self, token_id: int, logprob: Logprob) -> dict[str, Any]:
        assert self._codec
        raw = list(self._codec.token_bytes(token_id))
        return {"token": self._name(token_id), "logprob": _value(logprob), "bytes": raw}

    def _name(self, token_id: int) -> str:
        return (
            self._codec.token_text(token_id)
            if self._codec and not self._names_by_id
            else f"token_id:{token_id}"
        )


class TextOffsets:
    """Where in a choice's text each token begins, counted in characters."""

    def __init__(self, codec: Codec | None, skips_special_tokens: bool) -> None:
        self._codec, self._skips_special_tokens = codec, skips_special_tokens
        self._decoder, self._length = codecs.getincrementaldecoder("utf-8")("replace"), 0

    def of_prompt(self, token_ids: Sequence[int], text: str) -> list[int]:
        """The text may lack what the tokenizer adds: a BOS, or a space before the first word."""
        offsets = []
        for token_id in token_ids:
            offsets.append(self._length)
            piece = self._piece(token_id, skip_special=False)
            for found in (piece, piece.removeprefix(" ")):
                if text.startswith(found, self._length):
                    self._length += len(found)
                    break
            else:
                is_added = self._codec and not self._codec.visible([token_id], skip_special=True)
                self._length = min(self._length + (0 if is_added else len(piece)), len(text))
        self._decoder.reset()
        self._length = len(text)
        return offsets

    def of_output(self, token_ids: Sequence[int]) -> list[int]:
        offsets = []
        for token_id in token_ids:
            offsets.append(self._length)
            self._length += len(self._piece(token_id, self._skips_special_tokens))
        return offsets

    def _piece(self, token_id: int, skip_special: bool) -> str:
        if not (self._codec and self._codec.visible([token_id], skip_special)):
            return ""
        return self._decoder.decode(self._codec.token_bytes(token_id))


def for_prompt(positions: Sequence[PositionLogprobs | None]) -> list[dict[int, dict[str, Any]] | None]:
    return [
        {
            token_id: {"logprob": _value(each), "rank": each.rank, "decoded_token": each.decoded_token}
            for token_id, each in position.items()
        }
        if position
        else None
        for position in positions
    ]


def _by_rank(position: PositionLogprobs) -> list[tuple[int, Logprob]]:
    return sorted(position.items(), key=lambda item: -item[1].logprob)


def _value(logprob: Logprob) -> float:
    return logprob.logprob if logprob.logprob > _LOWEST else _LOWEST
