"""The tokenizer in a GGUF file's metadata. It gives the ids that llama.cpp gives."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from engine_gguf.tokenizer.entries import Entries
from engine_gguf.tokenizer.roles import find_roles
from engine_gguf.tokenizer.vocabulary import read_vocabulary

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

__all__ = ["load_tokenizer", "special_ids"]


def load_tokenizer(metadata: Mapping[str, Any], name: str) -> "PreTrainedTokenizerBase":
    entries = Entries(metadata, name)
    vocabulary = read_vocabulary(entries)
    templates = entries.chat_templates()
    # This import takes seconds, which workers and refusals need not spend.
    from engine_gguf.tokenizer.assembly import assemble

    return assemble(vocabulary, templates)


def special_ids(metadata: Mapping[str, Any], name: str) -> dict[str, Any]:
    """The BOS, and every id that ends generation, the EOS first.

    Malformed entries count as absent, so that such a file still runs with another tokenizer.
    """
    entries = Entries(metadata, name, lenient=True)
    roles = find_roles(entries, entries.array("tokens", str) or [])
    return {"bos_token_id": roles.bos, "eos_token_id": roles.ends}
