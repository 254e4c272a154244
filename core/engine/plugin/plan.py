"""What an engine will run and where its memory goes, as a plain value."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from engine.plugin.parallelism import Parallelism, Rank
from engine.plugin.plan_text import describe_layers, describe_plan
from engine.scheduling.cache_group import CacheGroup

# Each takes memory for its logits, so drafts add none beyond this.
_VERIFIED_SAMPLES = 128


@dataclass(frozen=True, kw_only=True)
class HostWeights:
    """What a placement backend keeps on the host, and what that costs a step."""

    feature: str
    host_bytes: Mapping[str, int]
    """Of weights, by the part of the model."""
    buffer_bytes: int
    """On the device, for those weights to pass through."""
    token_link_bytes: int
    """Copied to the device in a step of one token, if no cache has any of it."""
    step_link_bytes: int
    """The same, in a full step."""
    stand_in_bytes: int = 0
    """On the device, for the smaller copies of those weights that draft."""
    cpu_shares: Mapping[int, float] = field(default_factory=dict)
    """By a step's most tokens: the part of what it would copy that the CPU multiplies in place instead."""
    cpu_remark: str = ""
    """How those came about, or why there are none."""

    def cpu_share(self, num_tokens: int) -> float:
        return next((share for size, share in sorted(self.cpu_shares.items()) if size >= num_tokens), 0)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Weight bytes are exact. Before loading, activations are a bound, and the KV cache has the rest.

    With several ranks, an engine's plan has theirs in `ranks`, and its own bytes are those of one replica.

    Internal, and free to change: `blocks_needed`, `cache_groups`, `fixed_bytes`, `hides_progress`,
    `is_link_bound`, `kv_stale_after`, `most_pages`, `pages_per_block`, `rank_name` and `without`.
    """

    model: str
    architecture: str
    device: str
    dtype: str
    kernels: str
    formats: Mapping[str, int]
    """The bytes of weights in each format."""
    reserved: Mapping[str, int]
    """The bytes that features hold on the device."""
    features: tuple[str, ...]
    fallbacks: Mapping[str, str]
    """Features that were wanted but switched off, with the reasons."""
    max_num_seqs: int
    max_num_batched_tokens: int
    max_chunk_tokens: int
    """The most tokens of one sequence in a step."""
    max_model_len: int
    model_max_len: int
    """The model's own limit, which memory or the user may have lowered to `max_model_len`."""
    activation_bytes: int
    block_size: int
    block_bytes: int
    """For all layers. Cache groups share the pool, so what a window frees serves any layer."""
    num_blocks: int
    cache_groups: tuple[CacheGroup, ...]
    kv_stale_after: int | None
    """A sequence that grows past this length is computed again, because all its keys change."""
    kv_dtype: str
    """torch's name for it."""
    state_bytes: int = 0
    """Of one sequence, in the layers that keep a state instead of keys and values."""
    num_states: int = 0
    """Each running sequence has one, and the others hold snapshots of prefixes."""
    host_weights: HostWeights | None = None
    is_link_bound: bool = False
    """Whether a small step spends most of its time waiting for weights from the host."""
    max_draft_tokens: int = 0
    """Of one sequence in a step. 0 without speculation."""
    draft_source: str = ""
    parallelism: Parallelism = field(default_factory=Parallelism)
    rank: Rank = field(default_factory=Rank)
    first_layer: int = 0
    num_layers: int = 0
    ranks: tuple["Plan", ...] = ()

    @property
    def weight_bytes(self) -> int:
        return sum(self.formats.values())

    @property
    def offloaded_bytes(self) -> int:
        """The part of `weight_bytes` that lives on the host."""
        return sum(self.host_weights.host_bytes.values()) if self.host_weights else 0

    @property
    def device_weight_bytes(self) -> int:
        """The weights that stay on the device, and what the others need there."""
        in_their_place = (
            self.host_weights.buffer_bytes + self.host_weights.stand_in_bytes if self.host_weights else 0
        )
        return self.weight_bytes - self.offloaded_bytes + in_their_place

    @property
    def fixed_bytes(self) -> int:
        """Weights and reservations, on the device."""
        return self.device_weight_bytes + sum(self.reserved.values())

    @property
    def device_bytes(self) -> int:
        """All that the engine takes there."""
        return self.fixed_bytes + self.activation_bytes + self.cache_bytes

    @property
    def kv_bytes(self) -> int:
        return self.num_blocks * self.block_bytes

    @property
    def all_state_bytes(self) -> int:
        return self.num_states * self.state_bytes

    @property
    def cache_bytes(self) -> int:
        return self.kv_bytes + self.all_state_bytes

    @property
    def kv_tokens(self) -> int:
        """How many tokens the pool holds in every layer. Past a window, a token takes less."""
        return self.num_blocks * self.block_size

    @property
    def max_num_samples(self) -> int:
        """The most tokens that a step draws: one for each sequence, and one after each token of a draft."""
        with_drafts = min(self.max_num_seqs * (1 + self.max_draft_tokens), _VERIFIED_SAMPLES)
        return max(self.max_num_seqs, min(with_drafts, self.max_num_batched_tokens))

    @property
    def pages_per_block(self) -> int:
        return sum(group.pages_per_block for group in self.cache_groups)

    def most_pages(self, num_tokens: int, chunk_tokens: int) -> int:
        groups = self.cache_groups
        return sum(group.most_blocks(num_tokens, chunk_tokens) * group.pages_per_block for group in groups)

    def blocks_needed(self, num_tokens: int) -> int:
        """The least pool that can serve a sequence of this length."""
        return -(-self.most_pages(num_tokens, self.max_chunk_tokens) // self.pages_per_block)

    def without(self, fallbacks: Mapping[str, str]) -> "Plan":
        """With more features switched off, each for its reason."""
        features = tuple(name for name in self.features if name not in fallbacks)
        return replace(self, features=features, fallbacks={**self.fallbacks, **fallbacks})

    def as_dict(self) -> dict[str, Any]:
        totals = "weight_bytes", "offloaded_bytes", "device_bytes", "kv_bytes", "kv_tokens"
        ranks = {"ranks": [rank.as_dict() for rank in self.ranks]}
        return asdict(self) | {name: getattr(self, name) for name in totals} | ranks

    @property
    def rank_name(self) -> str:
        """Such as "rank 3 (cuda:3, layers 16-31)"."""
        return f"rank {self.parallelism.number_of(self.rank)} ({self.device}, {describe_layers(self)})"

    @property
    def hides_progress(self) -> bool | None:
        """For tqdm: ranks share a terminal, so only the first one draws on it."""
        return None if self.rank == Rank() else True

    def __str__(self) -> str:
        return describe_plan(self)
