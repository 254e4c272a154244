"""LoRA adapters, many in one batch, on weights of any format."""

from __future__ import annotations

from typing import TYPE_CHECKING

from engine.plugin import (
    Adapter,
    Hooks,
    Outline,
    Plan,
    PluginInfo,
    Settings,
    Site,
    Wrapper,
    hookimpl,
)
from engine_lora.options import ARGUMENT, LORA, LoraOptions

if TYPE_CHECKING:
    from torch import Tensor

    from engine_lora.layout import Layout
    from engine_lora.library import Library
    from engine_lora.requests import AdapterRequests, NoAdapters
    from engine_lora.steps import AdapterSteps


class LoraPlugin:
    """Each engine makes its own."""

    _layout: Layout | None = None
    _library: Library | None = None
    _steps: AdapterSteps | None = None

    @hookimpl
    def engine_plugin_info(self) -> PluginInfo:
        summary = "LoRA and DoRA adapters, chosen by each request"
        return PluginInfo(api_version=1, summary=summary, options=LoraOptions, provides=(LORA,))

    @hookimpl
    def engine_expect_argument(self, name: str) -> dict[str, object] | None:
        return {"enable_lora": True} if name == ARGUMENT else None

    @hookimpl
    def engine_reserve_memory(
        self, outline: Outline, plan: Plan, settings: Settings, hooks: Hooks
    ) -> dict[str, int] | None:
        if LORA.name not in plan.features:
            return None
        from engine_lora.layout import Layout
        from engine_lora.reading import choose_max_rank
        from engine_lora.steps import AdapterSteps

        # Choosing the rank may read an adapter, and this is called many times for each of the ranks.
        if not self._layout or self._layout.outline.whole is not outline.whole:
            self._layout = Layout(outline, choose_max_rank(outline.whole, settings, hooks))
        elif self._layout.outline is not outline:
            self._layout = Layout(outline, self._layout.max_rank)
        return {LORA.name: AdapterSteps.nbytes(self._layout, plan, settings[LoraOptions])}

    @hookimpl
    def engine_handle_requests(
        self, outline: Outline, settings: Settings, hooks: Hooks
    ) -> AdapterRequests | NoAdapters:
        from engine_lora.layout import Layout
        from engine_lora.requests import AdapterRequests, NoAdapters, open_library

        if not self._layout:
            return NoAdapters()
        self._library = self._library or open_library(Layout(outline, self._layout.max_rank), settings, hooks)
        return AdapterRequests(self._library, settings[LoraOptions])

    @hookimpl
    def engine_handle_steps(self, plan: Plan, settings: Settings) -> AdapterSteps | None:
        if self._layout:
            from engine_lora.steps import AdapterSteps

            self._steps = AdapterSteps(self._layout, plan, settings[LoraOptions])
        return self._steps

    @hookimpl
    def engine_wrap_site(self, site: Site) -> Wrapper[Tensor] | None:
        # Outside whatever supplies the base weight.
        return Wrapper(LORA.name, order=100, call=self._steps.wrap(site)) if self._steps else None

    @hookimpl(trylast=True)
    def engine_read_adapter(self, reference: str, outline: Outline, settings: Settings) -> Adapter:
        from engine_lora.peft import read_adapter

        return read_adapter(reference, outline, settings.core.download_dir)
