"""One stream of tokens, as the scheduler sees it."""

from array import array
from dataclasses import dataclass, field


@dataclass(eq=False, slots=True)
class Sequence:
    """A sequence has tokens known and tokens computed, and each step spends its budget closing that gap."""

    token_ids: list[int]
    """The prompt and the confirmed output."""
    max_len: int
    salt: bytes = b""
    """Whatever changes the KV cache besides the tokens. Only equal salts share prefixes."""
    reuses_prefix: bool = True

    num_scheduled_tokens: int = 0
    """Computed, or in a step that is in flight."""
    num_cached_tokens: int | None = None
    """What the prefix cache supplied when the sequence first ran."""
    pending_sample: int | None = None
    """While its next token is known only to the worker: its place among that step's samples."""
    num_steps_in_flight: int = 0
    finished: bool = False

    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    block_keys: list[bytes] = field(default_factory=list)
    num_published_blocks: int = 0

    @property
    def num_known_tokens(self) -> int:
        return len(self.token_ids) + (self.pending_sample is not None)
