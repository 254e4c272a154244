"""Text to tokens and back."""

import re
from collections.abc import Callable, Collection, Sequence

from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

from engine.plugin.parsers import find_special_tokens

REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_PIECE_CHARACTERS, _MOST_TOKENS_FROM_A_CUT = 2**15, 64
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}


class Codec:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self._size = len(tokenizer)
        self.special_tokens = find_special_tokens(tokenizer)
        self.special_ids = frozenset(self.special_tokens.values())
        self._added_ids = self.special_ids | tokenizer.added_tokens_decoder.keys()
        self._token_texts: dict[int, str] = {}
        self._special_tokens_in: dict[str, frozenset[str]] = {}
        self._are_bytes: dict[int, bool] = {}
        self._decode: Callable[[list[int]], str]
        if backend := getattr(tokenizer, "backend_tokenizer", None):
            self._decode = lambda ids: backend.decode(ids, skip_special_tokens=False)
        else:
            self._decode = lambda ids: str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))
        # Some decoders strip the space that starts a text. Behind a fixed token, every token keeps its own.
        self._anchor = self.encode(["a"], add_special_tokens=False)[0][-1:]
        self._anchor_length = len(self._decode(self._anchor))

    def is_far_longer(self, text: str, num_tokens: int) -> bool:
        """Tokenizes piece by piece, and so never much more than that many tokens."""
        for start in range(0, len(text), _PIECE_CHARACTERS):
            (piece,) = self.encode([text[start : start + _PIECE_CHARACTERS]], add_special_tokens=False)
            if (num_tokens := num_tokens - len(piece) + _MOST_TOKENS_FROM_A_CUT) < 0:
                return True
        return False

    def encode(self, texts: list[str], *, add_special_tokens: bool) -> list[list[int]]:
        if not texts:
            return []
        batch: list[list[int]] = self.tokenizer(
            texts, add_special_tokens=add_special_tokens, return_attention_mask=False, verbose=False
        )["input_ids"]
        bos_id = self.tokenizer.bos_token_id
        for text, ids in zip(texts, batch, strict=True):
            # Text from a chat template already starts with the BOS that the tokenizer adds.
            if (
                add_special_tokens
                and ids[:2] == [bos_id, bos_id]
                and text.startswith(str(self.tokenizer.bos_token))
            ):
                del ids[0]
        return batch

    def added_ids_starting(self, marker: str) -> list[int]:
        """Of the tokens that are always read whole, special or not, any that this text starts with."""
        (token_ids,) = self.encode([marker], add_special_tokens=False)
        added = [id_ for id_ in token_ids if id_ in self._added_ids]
        return [id_ for id_ in added[:1] if marker.startswith(self.token_text(id_))]

    def special_tokens_in(self, markers: str) -> frozenset[str]:
        if markers not in self._special_tokens_in:
            self._special_tokens_in[markers] = frozenset(filter(markers.__contains__, self.special_tokens))
        return self._special_tokens_in[markers]

    def visible(self, token_ids: Sequence[int], skip_special: bool, kept: Collection[int] = ()) -> list[int]:
        """The tokens that make text. A model's vocabulary is often padded past its tokenizer's."""
        hidden = self.special_ids if skip_special else ()
        return [id_ for id_ in token_ids if id_ < self._size and (id_ not in hidden or id_ in kept)]

    def decode(self, token_ids: list[int]) -> str:
        """Visible tokens' text, as it reads after other text."""
        return self._decode(self._anchor + token_ids)[self._anchor_length :]

    def decode_whole(self, token_ids: list[int]) -> str:
        """Any tokens' text, from its start, special ones included."""
        return self._decode(self.visible(token_ids, skip_special=False))

    def token_bytes(self, token_id: int) -> bytes:
        """Unlike its text, these are right for a token that holds part of a character."""
        if REPLACEMENT not in (text := self.token_text(token_id)):
            return text.encode()
        piece = str(self.tokenizer.convert_ids_to_tokens(token_id))
        if _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(piece[3:5])
        return bytes(map(_BYTE_OF.__getitem__, piece)) if set(piece) <= _BYTE_OF.keys() else text.encode()

    def token_text(self, token_id: int) -> str:
        if token_id not in self._token_texts:
            self._token_texts[token_id] = self.decode(self.visible([token_id], skip_special=False))
        return self._token_texts[token_id]

    def is_byte(self, token_id: int) -> bool:
        """Runs of such tokens decode as a whole: one bad byte turns all of them into replacement marks."""
        if (answer := self._are_bytes.get(token_id)) is None:
            piece = str(self.tokenizer.convert_ids_to_tokens(token_id))
            answer = self._are_bytes[token_id] = _BYTE_TOKEN.fullmatch(piece) is not None
        return answer
