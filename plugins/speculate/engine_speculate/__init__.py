"""Proposes tokens, of which the engine verifies many in one pass over the weights."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from engine.plugin import (
    DraftModel,
    Outline,
    Plan,
    PluginInfo,
    Settings,
    Site,
    Speculation,
    Wrapper,
    format_bytes,
    hookimpl,
)
from engine_speculate.options import FEWEST_BITS, SPECULATION, SpeculateOptions, SpeculativeConfig
from engine_speculate.proposer import PacedProposer

if TYPE_CHECKING:
    from torch import Tensor

    from engine_speculate.stand_ins import StandIns

# Of a draft model, unless a length is set. Its cache takes memory from the weights.
_USUAL_CONTEXT = 8192


@dataclass(frozen=True, kw_only=True)
class _Speculation(Speculation):
    config: SpeculativeConfig
    bits: int | None = None
    """Of the copies, if it drafts from those."""

    def open_proposer(self) -> PacedProposer:
        return PacedProposer(self.config)

    def advise_on_memory(self, plan: Plan) -> list[str]:
        if not (nbytes := plan.host_weights and plan.host_weights.stand_in_bytes):
            return []
        means = "n-grams" if self.bits == FEWEST_BITS else "fewer bits"
        return [f"draft from {means} (the copies take {format_bytes(nbytes)})"]


class SpeculatePlugin:
    """Each engine makes its own."""

    _stand_ins: StandIns | None = None

    @hookimpl
    def engine_plugin_info(self) -> PluginInfo:
        summary = "Lossless speculation: drafts from n-grams, a small model, or the model's own low-bit copy"
        return PluginInfo(api_version=1, summary=summary, options=SpeculateOptions, provides=(SPECULATION,))

    @hookimpl
    def engine_speculate(self, outline: Outline, plan: Plan, settings: Settings) -> Speculation | None:
        config = settings[SpeculateOptions].speculative_config
        if not config or SPECULATION.name not in plan.features:
            return None
        speculation = _Speculation(
            feature=SPECULATION.name,
            source="n-grams",
            max_tokens=config.num_speculative_tokens,
            config=config,
        )
        if config.model:
            options = config.model_dump(include={"model", "revision", "quantization"})
            context = config.max_model_len or settings.core.max_model_len
            draft_model = DraftModel(options, context or min(plan.max_model_len, _USUAL_CONTEXT))
            return replace(speculation, source=config.model, draft_model=draft_model)
        return _with_copies(speculation, outline) if config.method == "self" else speculation

    @hookimpl
    def engine_handle_steps(self, speculation: Speculation | None) -> StandIns | None:
        if isinstance(speculation, _Speculation) and speculation.bits:
            from engine_speculate.stand_ins import StandIns

            self._stand_ins = StandIns(speculation.bits)
        return self._stand_ins

    @hookimpl
    def engine_wrap_site(self, site: Site) -> Wrapper[Tensor] | None:
        return self._stand_ins.wrap(site) if self._stand_ins else None


def _with_copies(speculation: _Speculation, outline: Outline) -> _Speculation | None:
    """The finest comes first: memory yields more tokens as bits than as resident weights."""
    from engine_speculate.stand_ins import count_bytes, list_widths

    finest = None
    for bits in list_widths(speculation.config.bits, outline):
        source, nbytes = f"{bits}-bit copies of the offloaded weights", count_bytes(outline, bits)
        finest = replace(speculation, source=source, bits=bits, stand_in_bytes=nbytes, leaner=finest)
    return finest
