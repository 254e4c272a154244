"""How many ranks an engine has, and what each one is for."""

from dataclasses import dataclass, replace

_TIMES = {2: ("two", "twice"), 3: ("three", "three times"), 4: ("four", "four times")}


@dataclass(frozen=True)
class Rank:
    """One worker, on one device."""

    replica: int = 0
    stage: int = 0
    part: int = 0
    """Its place among the ranks that share the stage's layers."""


@dataclass(frozen=True)
class Parallelism:
    """How many ranks there are along each axis.

    Internal, and free to change: `as_flags`, `describe`, `list_ranks` and `ranks_of`.
    """

    tensor: int = 1
    pipeline: int = 1
    data: int = 1

    @property
    def ranks_per_replica(self) -> int:
        return self.tensor * self.pipeline

    @property
    def num_ranks(self) -> int:
        return self.ranks_per_replica * self.data

    def number_of(self, rank: Rank) -> int:
        return (rank.replica * self.pipeline + rank.stage) * self.tensor + rank.part

    def ranks_of(self, replica: int) -> list[Rank]:
        return [Rank(replica, stage, part) for stage in range(self.pipeline) for part in range(self.tensor)]

    def list_ranks(self) -> list[Rank]:
        """In the order of their numbers."""
        return [rank for replica in range(self.data) for rank in self.ranks_of(replica)]

    def as_flags(self) -> str:
        sizes = {"-tp": self.tensor, "-pp": self.pipeline, "-dp": self.data}
        return " ".join(f"{flag} {size}" for flag, size in sizes.items() if size > 1)

    def describe(self, devices: str) -> str:
        """`devices` is what ranks run on, in the plural. People often take a split model for two."""
        size = self.ranks_per_replica
        if self.data > 1:
            return f"{_in_words(self.data)[0]} copies over {self.num_ranks} {devices}, {size} for each"
        axis = "pipeline" if self.pipeline > 1 else "tensor"
        copies = next(count for count in range(2, size + 1) if getattr(self, axis) % count == 0)
        other = replace(self, data=copies, **{axis: getattr(self, axis) // copies})
        count, times = _in_words(copies)
        return (
            f"one copy over {size} {devices}; for {count} copies use `{other.as_flags()}`, "
            f"where a rank holds {times} the weights"
        )


def _in_words(count: int) -> tuple[str, str]:
    return _TIMES.get(count, (str(count), f"{count} times"))
