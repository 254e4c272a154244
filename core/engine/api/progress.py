"""The progress bar of a batch."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tqdm.auto import tqdm

from engine.api.outputs import RequestOutput


def with_progress(
    outputs: Iterable[RequestOutput], total: int, use_tqdm: bool | Callable[..., Any]
) -> Iterator[RequestOutput]:
    """Pass final outputs through, counting them. `use_tqdm` may be a stand-in for tqdm."""
    if not use_tqdm or not total:
        yield from outputs
        return
    make_bar = use_tqdm if callable(use_tqdm) else tqdm
    start, num_in, num_out = time.perf_counter(), 0, 0
    with make_bar(total=total, desc="Generating", unit="prompt", dynamic_ncols=True) as bar:
        for output in outputs:
            num_in += len(output.prompt_token_ids)
            num_out += sum(len(completion.token_ids) for completion in output.outputs)
            seconds = time.perf_counter() - start
            bar.set_postfix_str(
                f"{num_in / seconds:,.0f} tokens/s in, {num_out / seconds:,.0f} out", refresh=False
            )
            bar.update()
            yield output
