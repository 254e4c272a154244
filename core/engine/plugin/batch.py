"""The one object that carries a step's state to the layers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from engine.plugin.peers import ALONE, Peers

if TYPE_CHECKING:
    from torch import Tensor

    from engine.kernels import Kernels, PagedCache, Routing, StateCache, TokenLayout


@dataclass(frozen=True, slots=True)
class Batch:
    kernels: Kernels
    layout: TokenLayout
    caches: Mapping[int, PagedCache]
    """This rank's, by what `ModelBuilder.kv_cache` returned."""
    states: Mapping[int, StateCache] = field(default_factory=dict)
    """Likewise, by what `ModelBuilder.state` returned."""
    peers: Peers = ALONE
    output_rows: Tensor | None = None
    """At the head, which runs on a few rows only: the row of `layout` that each one came from."""
    routing: Routing | None = None
    """At a grouped site: the experts that each token goes to."""
