"""What an engine will run and where its memory goes, as a plain value."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any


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
    features: tuple[str, ...]
    fallbacks: Mapping[str, str]
    """Features that were wanted but switched off, with the reasons."""
    max_num_seqs: int
    max_num_batched_tokens: int
    max_model_len: int
    model_max_len: int
    """The model's own limit, which memory or the user may have lowered to `max_model_len`."""
    activation_bytes: int
    block_size: int
    block_bytes: int
    num_blocks: int

    @property
    def weight_bytes(self) -> int:
        return sum(self.formats.values())

    @property
    def kv_bytes(self) -> int:
        return self.num_blocks * self.block_bytes

    @property
    def kv_tokens(self) -> int:
        return self.num_blocks * self.block_size

    def as_dict(self) -> dict[str, Any]:
        totals = {"weight_bytes": self.weight_bytes, "kv_bytes": self.kv_bytes, "kv_tokens": self.kv_tokens}
        return asdict(self) | totals

    def __str__(self) -> str:
        formats = ", ".join(f"{name} {format_bytes(nbytes)}" for name, nbytes in self.formats.items())
        lines = [
            ("Model", f"{self.model} ({self.architecture})"),
            ("Device", f"{self.device}, {self.dtype}, {self.kernels} kernels"),
            ("Weights", formats),
            ("Activations", format_bytes(self.activation_bytes)),
            ("KV cache", f"{format_bytes(self.kv_bytes)}: {self.kv_tokens:,} tokens"),
            ("Context", f"{self.max_model_len:,} tokens, of the model's {self.model_max_len:,}"),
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
