"""Has the plugins read an adapter, whatever its kind of file."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from engine.plugin import Adapter, EngineError, Hooks, Outline, RequestError, Settings
from engine_lora.options import HIGHEST_RANK, USUAL_RANK, LoraOptions
from engine_lora.packing import rank_needed


@contextmanager
def opened(reference: str, outline: Outline, settings: Settings, hooks: Hooks) -> Iterator[Adapter]:
    """Whatever is wrong with it, now or within, becomes a `RequestError`."""
    try:
        # The process may have another default device.
        with torch.device("cpu"):
            with hooks() as call:
                adapter = call.engine_read_adapter(reference=reference, outline=outline, settings=settings)
            yield adapter
    except EngineError as error:
        raise RequestError(f"The adapter {reference!r:.200} cannot be used. {error}") from error
    except MemoryError as error:
        raise RequestError(
            f"The adapter {reference!r:.200} does not fit in host memory. Free some, or lower max_cpu_loras."
        ) from error


def choose_max_rank(outline: Outline, settings: Settings, hooks: Hooks) -> int:
    options = settings[LoraOptions]
    if options.max_lora_rank or not options.lora:
        return options.max_lora_rank or USUAL_RANK
    with opened(options.lora, outline, settings, hooks) as adapter:
        return min(max(rank_needed(adapter), USUAL_RANK), HIGHEST_RANK)
