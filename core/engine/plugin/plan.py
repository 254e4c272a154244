"""What an engine will run and where its memory goes, as a plain value."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from engine.scheduling.cache_group import CacheGroup


@dataclass(frozen=True)
class Plan:
    """Weight bytes are exact. Before loading, activations are estimated, and so is the KV cache's size."""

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

    @property
    def weight_bytes(self) -> int:
        return sum(self.formats.values())

    @property
    def fixed_bytes(self) -> int:
        """Weights and reservations."""
        return self.weight_bytes + sum(self.reserved.values())

    @property
    def kv_bytes(self) -> int:
        return self.num_blocks * self.block_bytes

    @property
    def kv_tokens(self) -> int:
        """How many tokens the pool holds in every layer. Past a window, a token takes less."""
        return self.num_blocks * self.block_size

    @property
    def pages_per_block(self) -> int:
        return sum(group.pages_per_block for group in self.cache_groups)

    def most_pages(self, num_tokens: int, chunk_tokens: int) -> int:
        groups = self.cache_groups
        return sum(group.most_blocks(num_tokens, chunk_tokens) * group.pages_per_block for group in groups)

    def blocks_needed(self, num_tokens: int) -> int:
        """The least pool that can serve a sequence of this length."""
        return -(-self.most_pages(num_tokens, self.max_chunk_tokens) // self.pages_per_block)

    def as_dict(self) -> dict[str, Any]:
        totals = {"weight_bytes": self.weight_bytes, "kv_bytes": self.kv_bytes, "kv_tokens": self.kv_tokens}
        return asdict(self) | totals

    def __str__(self) -> str:
        formats = ", ".join(f"{name} {format_bytes(nbytes)}" for name, nbytes in self.formats.items())
        num_layers = sum(group.num_layers for group in self.cache_groups)
        context = f"{self.max_model_len:,} tokens, of the model's {self.model_max_len:,}"
        context_bytes = self.blocks_needed(self.max_model_len) * self.block_bytes
        lines = [
            ("Model", f"{self.model} ({self.architecture})"),
            ("Device", f"{self.device}, {self.dtype}, {self.kernels} kernels"),
            ("Weights", formats),
            *(("Reserved", f"{name} {format_bytes(nbytes)}") for name, nbytes in self.reserved.items()),
            ("Activations", format_bytes(self.activation_bytes)),
            ("KV cache", f"{format_bytes(self.kv_bytes)}: {self.kv_tokens:,} tokens"),
            *(
                ("Window", f"{group.num_layers} of {num_layers} layers keep the last {group.window:,} tokens")
                for group in self.cache_groups
                if group.window
            ),
            ("Context", f"{context}; a full one takes {format_bytes(context_bytes)} of the cache"),
            ("Step", f"up to {self.max_num_batched_tokens:,} tokens of {self.max_num_seqs:,} sequences"),
            ("Features", ", ".join(self.features) or "none"),
            *(("Switched off", f"{name}, because {why}") for name, why in self.fallbacks.items()),
        ]
        return "\n".join(f"{label:<13}{text}" for label, text in lines)


def format_bytes(nbytes: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20)):
        if nbytes >= size:
            return f"{nbytes / size:,.2f} {unit}"
    return f"{nbytes / 2**10:.1f} KiB"
