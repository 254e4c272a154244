"""The front's side: admits each request's adapter, finds it a slot, and tells the worker."""

import numbers
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from engine.plugin import Hooks, LoRARequest, RequestError, RequestHandler, Settings, Ticket
from engine_lora.layout import Layout
from engine_lora.library import Library, Source
from engine_lora.messages import AdapterStep, Filling, PackedAdapter
from engine_lora.options import ARGUMENT, LORA, LoraOptions
from engine_lora.packing import pack
from engine_lora.reading import opened
from engine_lora.slots import Slots

# Errors quote it, and so it may have no control characters.
_REFERENCE = re.compile(r"[^\x00-\x1f\x7f-\x9f]{1,4096}")


@dataclass(eq=False)
class AdapterTicket(Ticket):
    source: Source
    slot: int = -1


class AdapterRequests(RequestHandler[AdapterTicket, AdapterStep]):
    feature, argument = LORA.name, ARGUMENT
    _slots: Slots[AdapterTicket]
    _fillings: dict[int, Filling]
    # Only to keep them known to the library.
    _slot_sources: dict[int, Source]

    def __init__(self, library: Library, options: LoraOptions) -> None:
        """Replicas share the library."""
        self._library, self._options = library, options
        self._default = library.open(0, options.lora, is_lasting=True) if options.lora else None
        self._worker = object()
        self.reset()

    def may_block(self, value: object) -> bool:
        return value is not None and not self._library.knows(*_identify(value))

    def admit(self, value: object) -> AdapterTicket | None:
        source = self._default if value is None else self._library.open(*_identify(value))
        return AdapterTicket(source.digest, source) if source else None

    def submit(self, ticket: AdapterTicket) -> bool:
        self._slots.request(ticket.source.digest, ticket)
        return False

    def take_ready(self) -> Iterator[tuple[AdapterTicket, RequestError | None]]:
        for tickets, slot, is_new in self._slots.grant():
            failures = self._fill(slot, [ticket.source for ticket in tickets]) if is_new else {}
            for ticket in tickets:
                ticket.slot = slot
                yield ticket, failures.get(ticket.source)

    def describe(self, tickets: Sequence[AdapterTicket | None]) -> AdapterStep:
        fillings, self._fillings = self._fillings, {}
        digests = {each.digest for each in fillings.values()}
        kept = self._library.hand_over(digests, self._worker) if fillings else None
        slots = np.array([ticket.slot if ticket else -1 for ticket in tickets], np.int32)
        return AdapterStep(slots, fillings, kept)

    def release(self, ticket: AdapterTicket) -> None:
        self._slots.release(ticket.source.digest, ticket)

    def reset(self) -> None:
        self._slots, self._fillings, self._slot_sources = Slots(self._options.max_loras), {}, {}
        self._library.forget(self._worker)

    def _fill(self, slot: int, copies: list[Source]) -> dict[Source, RequestError]:
        """Any copy of the adapter will do. Failing that, the answer is what is wrong with each."""
        failures = {}
        for source in dict.fromkeys(copies):
            try:
                self._fillings[slot] = self._library.fetch(source, self._worker)
                self._slot_sources[slot] = source
                return {}
            except RequestError as error:
                failures[source] = error
        self._slots.vacate(copies[0].digest)
        return failures


class NoAdapters(RequestHandler[Ticket, None]):
    """Stands in while LoRA is off, to say how to switch it on."""

    feature, argument = AdapterRequests.feature, AdapterRequests.argument

    def admit(self, value: object) -> None:
        if value is not None:
            raise RequestError("lora_request needs an engine that was created with enable_lora=True.")


def open_library(layout: Layout, settings: Settings, hooks: Hooks) -> Library:
    def read(reference: str) -> PackedAdapter:
        with opened(reference, layout.outline, settings, hooks) as adapter:
            return pack(adapter, layout)

    options, may_lose_worker = (
        settings[LoraOptions],
        settings.core.distributed_executor_backend in ("mp", "ray"),
    )
    return Library(options.max_cpu_loras or options.max_loras, read, keeps_copies=may_lose_worker)


def _identify(request: object) -> tuple[int, str]:
    if not isinstance(request, LoRARequest):
        raise RequestError(f"lora_request should be a LoRARequest(name, id, path), not {request!r:.60}.")
    number, path = request.lora_int_id, request.lora_path
    if not isinstance(number, numbers.Integral) or number < 1:
        raise RequestError(f"lora_int_id should be a positive integer, not {number!r:.60}.")
    reference = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not (isinstance(reference, str) and _REFERENCE.fullmatch(reference)):
        raise RequestError(f"lora_path should be a folder, a file or a name on the hub, not {path!r:.60}.")
    return int(number), reference
