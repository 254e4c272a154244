"""transformers' fast tokenizer, with the rare texts that its backend would get wrong cut up beforehand."""

from typing import Any

from tokenizers import Tokenizer, models
from transformers import BatchEncoding, TokenizersBackend

from engine_gguf.tokenizer.score_merger import ScoreMerger
from engine_gguf.tokenizer.whole_tokens import WholeTokens

# With these, callers rely on how the backend itself reads the text.
_BACKEND_OPTIONS = (
    "text_pair",
    "is_split_into_words",
    "return_offsets_mapping",
    "split_special_tokens",
    "sanitize_control_tokens",
)


class GGUFTokenizer(TokenizersBackend):
    _whole_tokens = WholeTokens((), ())
    _merger: ScoreMerger | None = None

    @classmethod
    def around(
        cls, backend: Tokenizer, whole_tokens: WholeTokens, merger: ScoreMerger | None, **options: Any
    ) -> "GGUFTokenizer":
        # The constructor would copy the backend through JSON, which takes longer than building it.
        tokenizer = cls(tokenizer_object=Tokenizer(models.BPE()), **options)
        tokenizer._tokenizer, tokenizer._whole_tokens, tokenizer._merger = backend, whole_tokens, merger
        return tokenizer

    def _encode_plus(self, text: Any, *arguments: Any, **options: Any) -> BatchEncoding:
        texts = text if isinstance(text, list | tuple) else [text]
        if not arguments and not any(map(options.get, _BACKEND_OPTIONS)) and self._needs_cutting(texts):
            words = list(map(self._cut, texts))
            text = words if texts is text else words[0]
            options["is_split_into_words"] = True
        return super()._encode_plus(text, *arguments, **options)

    def _needs_cutting(self, texts: list[Any] | tuple[Any, ...]) -> bool:
        if not all(isinstance(text, str) for text in texts):
            return False
        return self._merger is not None or any(map(self._whole_tokens.may_mislead_backend, texts))

    def _cut(self, text: str) -> list[str]:
        """Words that the backend encodes one by one."""
        words = []
        for part, is_whole in self._whole_tokens.split(text):
            words += [part] if is_whole or self._merger is None else self._merger.split(part)
        # transformers cannot tell an empty list of words from an empty batch.
        return words or [""]
