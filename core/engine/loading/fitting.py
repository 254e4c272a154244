"""Gives out memory in order: reservations, activations, the least KV cache, weights, then more KV cache."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from engine.errors import InsufficientMemoryError, PluginError
from engine.loading.activations import bound_activations
from engine.loading.devices import Hardware
from engine.loading.memory import USEFUL_CONTEXT, room_for_weights, size_kv_cache
from engine.plugin import Outline, Placement, Plan, Room, Settings, traits
from engine.plugin.host import PluginHost
from engine.plugin.plan import Offload, format_bytes

# Loading takes this much of the host's memory for each byte that stays there.
_HOST_OVERHEAD = 1.1
# About what a card multiplies while a byte crosses its link.
_FLOPS_PER_LINK_BYTE = 6000
# More would take so much memory from the weights that decoding slows down.
_STREAMING_TOKENS = 4096
# Of the weights. A card reads its own memory some 50 times as fast as the host's.
_LINK_BOUND_SHARE = 1 / 16
_PARTS = {"linear": "layers", "grouped": "experts", "router": "routers"}


class Fit(NamedTuple):
    plan: Plan
    placement: Placement | None


@dataclass(frozen=True)
class Fitter:
    host: PluginHost
    settings: Settings
    outline: Outline
    hardware: Hardware

    def fit(self, draft: Plan) -> Fit:
        """On a device that nothing else uses."""
        usual = self._reserve_and_place(draft)
        if not (offload := usual.plan.offload):
            return usual
        draft = replace(
            draft, is_link_bound=offload.token_link_bytes > _LINK_BOUND_SHARE * draft.weight_bytes
        )
        if self._wants_more_tokens(draft, offload):
            num_tokens = _STREAMING_TOKENS
            chunk = min(self.settings.core.long_prefill_token_threshold or num_tokens, num_tokens)
            with suppress(InsufficientMemoryError):
                larger = self._reserve_and_place(
                    replace(draft, max_num_batched_tokens=num_tokens, max_chunk_tokens=chunk)
                )
                if larger.plan.max_model_len >= min(usual.plan.max_model_len, USEFUL_CONTEXT):
                    return larger
        return self._reserve_and_place(draft)

    def place(self, plan: Plan, free_bytes: int) -> Fit:
        """Decide anew where the weights live, for a device that has this much free."""
        plan, room = replace(plan, offload=None), self._room(plan, free_bytes)
        with self.host.hooks() as hooks:
            answers: list[Placement] = hooks.engine_place_weights(
                outline=self.outline, plan=plan, room=room, settings=self.settings
            )
        for each in answers:
            self._check(each)
        placement = next((each for each in answers if each.sites and each.feature in plan.features), None)
        plan = replace(plan, offload=_describe(placement, plan) if placement else None)
        if plan.offloaded_bytes > room.host_bytes:
            kept, available = map(format_bytes, (plan.offloaded_bytes, self.hardware.host_bytes))
            fix = ", or ".join(self._advice(plan, free_bytes)) or "offload less, or free host memory"
            raise InsufficientMemoryError(
                f"{plan.model} would keep {kept} of weights on the host, and take a tenth more while "
                f"loading, but {available} is available there. To run, {fix}."
            )
        return Fit(self.size(plan, free_bytes), placement)

    def size(self, plan: Plan, free_bytes: int) -> Plan:
        """Give the KV cache what is left."""
        total_bytes, usable_bytes = self.hardware.memory_bytes, free_bytes
        if self.hardware.shares_host_memory:
            usable_bytes -= plan.offloaded_bytes
            total_bytes = usable_bytes
        return size_kv_cache(
            plan, self.settings.core, total_bytes, usable_bytes, lambda: self._advice(plan, free_bytes)
        )

    def _reserve_and_place(self, draft: Plan) -> Fit:
        with self.host.hooks() as hooks:
            answers = hooks.engine_reserve_memory(
                outline=self.outline, plan=draft, settings=self.settings, hooks=self.host.hooks
            )
        reserved = {
            name: size for answer in answers for name, size in answer.items() if name in draft.features
        }
        plan = replace(draft, reserved=reserved)
        activation_bytes = bound_activations(plan, self.outline, self.hardware.memory_bytes)
        return self.place(replace(plan, activation_bytes=activation_bytes), self.hardware.most_free_bytes)

    def _room(self, plan: Plan, free_bytes: int) -> Room:
        hardware = self.hardware
        device_bytes = room_for_weights(plan, self.settings.core, hardware.memory_bytes, free_bytes)
        # Within one memory, moving weights gains nothing.
        device_bytes = plan.weight_bytes if hardware.shares_host_memory else device_bytes
        return Room(device_bytes, int(hardware.host_bytes / _HOST_OVERHEAD))

    def _advice(self, plan: Plan, free_bytes: int) -> list[str]:
        with self.host.hooks() as hooks:
            advice: list[str] = hooks.engine_advise_on_memory(
                outline=self.outline,
                plan=replace(plan, offload=None),
                room=self._room(plan, free_bytes),
                settings=self.settings,
            )
        return advice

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

    def _wants_more_tokens(self, plan: Plan, offload: Offload) -> bool:
        """Whether the budget is a default one, whose products are done before the weights have arrived."""
        if self.settings.core.max_num_batched_tokens or plan.device == "cpu":
            return False
        num_tokens = plan.max_num_batched_tokens
        linears = [site for site in self.outline.sites if site.kind in ("linear", "grouped")]
        flops = sum(2 * site.rows * site.modules[0].columns * site.experts_per_token for site in linears)
        return (
            num_tokens < _STREAMING_TOKENS
            and num_tokens * flops < offload.step_link_bytes * _FLOPS_PER_LINK_BYTE
        )


def _describe(placement: Placement, plan: Plan) -> Offload:
    parts: Counter[str] = Counter()
    for site in placement.sites:
        parts[_PARTS.get(site.kind, site.kind)] += site.nbytes
    return Offload(
        feature=placement.feature,
        host_bytes=dict(parts),
        buffer_bytes=placement.buffer_bytes,
        token_link_bytes=placement.link_bytes(1),
        step_link_bytes=placement.link_bytes(plan.max_num_batched_tokens),
    )
