"""Makes a site's output whole, where its weight is cut among ranks."""

from collections.abc import Sequence

from torch import Tensor

from engine.plugin import Apply, Batch, Site


def rejoined(site: Site, apply: Apply, vocabulary_widths: Sequence[int]) -> Apply:
    """Cut rows of a linear layer stay apart, for the next one's columns."""
    module, shard, peers = site.segments[0].module, site.segments[0].shard, site.peers

    def embed(token_ids: Tensor, batch: Batch) -> Tensor:
        shifted = token_ids - shard.rows.start
        own = shifted.clamp(0, len(shard.rows) - 1)
        return peers.sum(apply(own, batch).masked_fill((own != shifted)[:, None], 0))

    if shard == module.whole:
        return apply
    if site.kind == "embedding":
        return embed
    if site.kind == "head":
        return lambda x, batch: peers.concatenate(apply(x, batch), vocabulary_widths)
    if len(shard.columns) < module.columns:
        return lambda x, batch: peers.sum(apply(x, batch).contiguous())
    return apply
