"""Gives out memory in order: reservations, activations, the least KV cache, weights, then more KV cache."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from engine.errors import InsufficientMemoryError, PluginError
from engine.loading.activations import bound_activations
from engine.loading.devices import Hardware
from engine.loading.memory import (
    USEFUL_CONTEXT,
    room_beside_steps,
    room_for_weights,
    size_kv_cache,
    size_setting,
    wanted_context,
)
from engine.plugin import (
    CoreOptions,
    Outline,
    Placement,
    Plan,
    Room,
    Settings,
    Speculation,
    format_bytes,
    traits,
)
from engine.plugin.host import PluginHost

# Loading takes this much of the host's memory for each byte that stays there.
HOST_OVERHEAD = 1.1
# About what a card multiplies while a byte crosses its link.
_FLOPS_PER_LINK_BYTE = 6000
# More would take so much memory from the weights that decoding slows down.
_STREAMING_TOKENS = 4096
# Of the weights. A card reads its own memory some 50 times as fast as the host's.
_LINK_BOUND_SHARE = 1 / 16
# Of the contexts that are worth advising.
_SHORTEST_CONTEXT = 512


class Fit(NamedTuple):
    plan: Plan
    placement: Placement | None
    fitter: "Fitter"
    """The one whose speculation was taken."""


@dataclass(frozen=True)
class Fitter:
    host: PluginHost
    settings: Settings
    outline: Outline
    hardware: Hardware
    sketch: Plan
    """With no memory given out."""
    is_possible: Callable[[str], bool]
    """Whether a feature would pass negotiation, if it were wanted."""
    speculation: Speculation | None = None

    @property
    def leaner(self) -> "Fitter | None":
        """With a speculation that takes less memory, if there is one."""
        if not (leaner := self.speculation and self.speculation.leaner):
            return None
        return replace(self, speculation=leaner, sketch=replace(self.sketch, draft_source=leaner.source))

    def fit(self) -> Fit:
        """On a device that nothing else uses."""
        return self._fit(self.sketch, self.hardware.most_free_bytes, may_grow=True)

    def refit(self, plan: Plan, free_bytes: int) -> Fit:
        """On a device that has this much free. No limit rises above the plan's, which the front has seen."""
        sketch = replace(self.sketch, max_model_len=plan.max_model_len, max_num_seqs=plan.max_num_seqs)
        return self._fit(sketch, free_bytes, plan.max_num_batched_tokens > sketch.max_num_batched_tokens)

    def measure_room(self) -> int:
        """For weights and cache together."""
        hardware, plan = self.hardware, self._reserve(self.sketch)
        return room_beside_steps(plan, self.settings.core, hardware.memory_bytes, hardware.most_free_bytes)

    def size(self, plan: Plan, free_bytes: int) -> Plan:
        """Give the KV cache what is left."""
        total_bytes, usable_bytes = self.hardware.memory_bytes, free_bytes
        if self.hardware.shares_host_memory:
            usable_bytes -= plan.offloaded_bytes
            total_bytes = usable_bytes

        def advise() -> list[str]:
            own = self.speculation.advise_on_memory(plan) if self.speculation else ()
            return [*self._advice(plan, free_bytes), *own]

        return size_kv_cache(plan, self.settings.core, total_bytes, usable_bytes, advise)

    def _fit(self, sketch: Plan, free_bytes: int, may_grow: bool) -> Fit:
        if not (leaner := self.leaner):
            return self._fit_limits(sketch, free_bytes, may_grow)
        with suppress(InsufficientMemoryError):
            fit, options = self._fit_limits(sketch, free_bytes, may_grow), self.settings.core
            # A cache of a set size would get none of the memory that is saved.
            if size_setting(options) or fit.plan.max_model_len >= wanted_context(sketch, options):
                return fit
        return leaner._fit(replace(sketch, draft_source=leaner.sketch.draft_source), free_bytes, may_grow)

    def _fit_limits(self, sketch: Plan, free_bytes: int, may_grow: bool) -> Fit:
        if sketch.num_states:
            # States bound the sequences, and a state is far larger than the logits that a sequence needs.
            lean = replace(self._reserve(replace(sketch, max_num_seqs=1)), max_num_seqs=sketch.max_num_seqs)
            sketch = replace(sketch, max_num_seqs=self._place(lean, free_bytes).plan.max_num_seqs)
        usual = self._place(self._reserve(sketch), free_bytes).plan
        link_bytes = usual.host_weights.token_link_bytes if usual.host_weights else 0
        sketch = replace(sketch, is_link_bound=link_bytes > _LINK_BOUND_SHARE * sketch.weight_bytes)
        if may_grow and self._wants_more_tokens(usual):
            num_tokens = _STREAMING_TOKENS
            chunk = min(self.settings.core.long_prefill_token_threshold or num_tokens, num_tokens)
            grown = replace(sketch, max_num_batched_tokens=num_tokens, max_chunk_tokens=chunk)
            with suppress(InsufficientMemoryError):
                larger = self._place(self._reserve(grown), free_bytes)
                if _keeps_context(larger.plan, usual):
                    return larger
        return self._place(self._reserve(sketch), free_bytes)

    def _reserve(self, sketch: Plan) -> Plan:
        with self.host.hooks() as hooks:
            answers = hooks.engine_reserve_memory(
                outline=self.outline, plan=sketch, settings=self.settings, hooks=self.host.hooks
            )
        reserved = {
            name: size for answer in answers for name, size in answer.items() if name in sketch.features
        }
        plan = replace(sketch, reserved={**sketch.reserved, **reserved})
        activation_bytes = bound_activations(plan, self.outline, self.hardware.memory_bytes)
        return replace(plan, activation_bytes=activation_bytes)

    def _place(self, plan: Plan, free_bytes: int) -> Fit:
        room = self._room(plan, self.settings.core, free_bytes)
        with self.host.hooks() as hooks:
            answers: list[Placement] = hooks.engine_place_weights(
                outline=self.outline, plan=plan, room=room, settings=self.settings
            )
        for each in answers:
            self._check(each)
        placement = next((each for each in answers if each.sites and each.feature in plan.features), None)
        plan = replace(plan, host_weights=placement.describe(plan, room) if placement else None)
        if (
            self.speculation
            and room.stand_in_bytes
            and not (plan.host_weights and plan.host_weights.stand_in_bytes)
        ):
            plan = _stop_speculating(plan, self.speculation)
        if plan.offloaded_bytes > room.host_bytes:
            kept, available = map(format_bytes, (plan.offloaded_bytes, self.hardware.seat.host_bytes))
            fix = ", or ".join(self._advice(plan, free_bytes)) or "offload less, or free host memory"
            raise InsufficientMemoryError(
                f"{plan.model} would keep {kept} of weights on the host, and take a tenth more while "
                f"loading, but {available} is available there. To run, {fix}."
            )
        return Fit(self.size(plan, free_bytes), placement, self)

    def _room(self, plan: Plan, options: CoreOptions, free_bytes: int) -> Room:
        hardware = self.hardware
        device_bytes = room_for_weights(plan, options, hardware.memory_bytes, free_bytes)
        # Within one memory, moving weights gains nothing.
        device_bytes = plan.weight_bytes if hardware.shares_host_memory else device_bytes
        stand_in_bytes = self.speculation.stand_in_bytes if self.speculation else {}
        return Room(device_bytes, int(hardware.seat.host_bytes / HOST_OVERHEAD), stand_in_bytes)

    def _advice(self, plan: Plan, free_bytes: int) -> list[str]:
        """For the context that is wanted, or else for a shorter one."""
        options = self.settings.core
        if advice := self._ask(plan, self._room(plan, options, free_bytes)):
            return advice
        length = wanted_context(plan, options)
        while (length := length // 2) >= _SHORTEST_CONTEXT:
            room = self._room(plan, options.model_copy(update={"max_model_len": length}), free_bytes)
            if plan.device_weight_bytes <= room.device_bytes:
                break
            if advice := self._ask(plan, room):
                return [f"{each} with max_model_len={length}" for each in advice]
        return []

    def _ask(self, plan: Plan, room: Room) -> list[str]:
        with self.host.hooks() as hooks:
            answers = hooks.engine_advise_on_memory(
                outline=self.outline, plan=replace(plan, host_weights=None), room=room, settings=self.settings
            )
        return [text for answer in answers for name, text in answer.items() if self.is_possible(name)]

    def _check(self, placement: Placement) -> None:
        name, plugin = placement.feature, self.host.provider("feature", placement.feature)
        # Otherwise it would have escaped negotiation.
        if not any(
            part.name == name and traits.PLACES_WEIGHTS in part.traits for part in plugin.info.provides
        ):
            raise PluginError(
                f"Plugin {plugin.name!r} places weights, so {name!r} needs traits.PLACES_WEIGHTS."
            )
        if shared := [site.name for site in placement.sites if self.outline.is_shared(site)]:
            raise PluginError(
                f"Plugin {plugin.name!r} places {shared[0]} on the host, but two sites share that weight. "
                "It has to stay on the device."
            )

    def _wants_more_tokens(self, plan: Plan) -> bool:
        """Whether the budget is a default one, whose products are done before the weights have arrived."""
        if not plan.host_weights or self.settings.core.max_num_batched_tokens or plan.device == "cpu":
            return False
        num_tokens = plan.max_num_batched_tokens
        linears = [site for site in self.outline.sites if site.kind in ("linear", "grouped")]
        flops = sum(2 * site.rows * site.columns * site.experts_per_token for site in linears)
        return (
            num_tokens < _STREAMING_TOKENS
            and num_tokens * flops < plan.host_weights.step_link_bytes * _FLOPS_PER_LINK_BYTE
        )


def _stop_speculating(plan: Plan, speculation: Speculation) -> Plan:
    reason = f"it drafts from {speculation.source}, and no layer or expert is on the host"
    return replace(plan.without({speculation.feature: reason}), max_draft_tokens=0)


def _keeps_context(larger: Plan, usual: Plan) -> bool:
    # A backend that makes room does so for a set length. What it frees beyond that is chance.
    has_made_room = larger.offloaded_bytes > usual.offloaded_bytes
    return larger.max_model_len >= usual.max_model_len or (
        has_made_room and larger.max_model_len >= USEFUL_CONTEXT
    )
