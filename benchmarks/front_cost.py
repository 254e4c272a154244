"""What the front spends on a step (scheduling, building it, recording it), by batch size and queue length.

The worker is a stand-in that answers at once, so nothing else is in the figures.
"""

import statistics
import time

from engine import LLM, SamplingParams
from engine.bench.shapes import model_for
from engine.runtime.messages import Sampled, Sampling, Step


class InstantWorker:
    def forward(self, step: Step) -> None:
        pass

    def sample(self, sampling: Sampling) -> None:
        self._num_samples = len(sampling.rows)

    def collect(self) -> Sampled:
        return Sampled([7] * self._num_samples)


def step_microseconds(model: str, batch_size: int, num_waiting: int) -> tuple[float, float]:
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "device": "cpu", "async_scheduling": True}
    small = {"num_hidden_layers": 1, "vocab_size": 2**17}
    with LLM(
        model, **options, hf_overrides=small, max_num_seqs=batch_size, max_num_batched_tokens=8192
    ) as llm:
        admission, loop = llm._front.admission, llm._front.loop
        loop.worker = InstantWorker()
        prompts = [[index] * 32 for index in range(batch_size + num_waiting)]
        loop.submit(admission.admit(prompts, SamplingParams(max_tokens=128), default_kind=None))
        times = []
        for _ in range(400):
            start = time.perf_counter()
            loop.step()
            times.append(time.perf_counter() - start)
    return statistics.median(times[1:]) * 1e6, statistics.mean(times[1:]) * 1e6


if __name__ == "__main__":
    with model_for("smollm2-135m") as folder:
        for batch_size in (1, 64, 1024):
            for num_waiting in (4 * batch_size, 100_000):
                median, mean = step_microseconds(folder, batch_size, num_waiting)
                print(
                    f"{batch_size:>4} + {num_waiting:>6} waiting: median {median:,.0f} us, mean {mean:,.0f}"
                )
