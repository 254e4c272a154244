"""Low-bit copies of the weights on the host. They stay on the device, and take their place in a draft."""

from functools import partial

from torch import Tensor

from engine.plugin import Apply, Batch, Outline, Site, StepHandler, StepRows, UnsupportedError, Wrapper
from engine_speculate.options import FEWEST_BITS, SPECULATION
from engine_speculate.rounding import round_site, rounded_bytes

_KINDS = "linear", "grouped"
# Past this share of the weights' own size, the memory is better spent on keeping those.
_LARGEST_SHARE = 0.8
_USUAL_BITS, _UNASKED_BITS = 4, range(FEWEST_BITS, 7)


def list_widths(bits: int | None, outline: Outline) -> list[int]:
    """The bits that the copies may have, from the fewest up."""
    own_bytes = sum(site.nbytes for site in outline.whole.sites if site.kind in _KINDS)

    def share_at(width: int) -> float:
        return sum(count_bytes(outline.whole, width).values()) / own_bytes

    # Coarser copies of a model that is already about so small gain too little to be made unasked.
    if (share := share_at(width := bits or _USUAL_BITS)) > _LARGEST_SHARE:
        would_fewer_do = share_at(FEWEST_BITS) <= _LARGEST_SHARE
        fewer = 'Lower "bits" in speculative_config, or draft' if would_fewer_do else "Draft"
        raise UnsupportedError(
            f"{width}-bit copies would take {share:.0%} of what this model's own weights do, so offloading "
            f'those would save little or nothing. {fewer} with {{"method": "ngram"}} or a small model.'
        )
    return [bits] if bits else [width for width in _UNASKED_BITS if share_at(width) <= _LARGEST_SHARE]


def count_bytes(outline: Outline, bits: int) -> dict[str, int]:
    """By the name of each site that could have one."""
    return {
        site.name: rounded_bytes(site, bits, outline.target) for site in outline.sites if site.kind in _KINDS
    }


class StandIns(StepHandler[bool]):
    """Drafts have graphs of their own, in which nothing crosses the link."""

    feature, num_variants = SPECULATION.name, 2

    def __init__(self, bits: int) -> None:
        self._bits, self._is_drafting = bits, False
        self._products: dict[Site, Apply] = {}

    def wrap(self, site: Site) -> Wrapper[Tensor] | None:
        if not site.is_on_host or site.kind not in _KINDS:
            return None
        self._products[site] = round_site(site, self._bits)
        # Inside LoRA, so that a draft has its request's adapter.
        return Wrapper(self.feature, order=50, call=partial(self._apply, site))

    def prepare(self, data: bool | None, rows: StepRows) -> int:
        self._is_drafting = bool(data)
        return int(self._is_drafting)

    def rehearse(self, variant: int, rows: StepRows) -> None:
        self._is_drafting = bool(variant)

    def close(self) -> None:
        self._products.clear()

    def _apply(self, site: Site, inner: Apply, x: Tensor, batch: Batch) -> Tensor:
        return (self._products[site] if self._is_drafting else inner)(x, batch)
