"""What the front spends on a step (scheduling, building it, recording it), by batch size and queue length.

The workers are stand-ins that answer at once. With ranks, they are behind real sockets, and the figure is the
processor time of the front's thread. A round takes sequences from their admission to their end.
"""

import os
import socket
import statistics
import time
from contextlib import suppress

from engine import LLM, SamplingParams
from engine.bench.shapes import model_for
from engine.parallel.channel import Channel, encode, read_message
from engine.parallel.worker import Answer
from engine.runtime.messages import Sampled, Sampling, Step

STEPS, ROUNDS = 128, 5


class InstantWorker:
    channels, is_failing = (), False

    def forward(self, step: Step) -> None:
        pass

    def sample(self, sampling: Sampling) -> None:
        self._num_samples = len(sampling.rows)

    def collect(self) -> Answer[Sampled]:
        return Answer(Sampled([7] * self._num_samples))

    def check(self) -> None:
        pass


def connect_instant_rank(has_results: bool) -> Channel:
    ours, theirs = socket.socketpair()
    if not os.fork():
        worker, stream = InstantWorker(), theirs.makefile("rb")
        ours.close()
        with suppress(EOFError, OSError):
            while True:
                method, *arguments = read_message(stream)
                if (answer := getattr(worker, method)(*arguments)) and has_results:
                    theirs.sendall(b"".join(encode(answer.value)))
        os._exit(0)
    theirs.close()
    return Channel(ours)


def step_microseconds(
    model: str, batch_size: int, num_waiting: int, tp: int = 1, pp: int = 1, dp: int = 1
) -> float:
    """The batch is that of one step, so each stage and each replica has so many sequences."""
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "device": "cpu", "async_scheduling": True}
    layout = {"tensor_parallel_size": tp, "pipeline_parallel_size": pp, "data_parallel_size": dp}
    limits = {"max_num_seqs": batch_size * pp, "max_num_batched_tokens": 8192, "enforce_eager": True}
    with LLM(model, **options, **layout, **limits, hf_overrides={"num_hidden_layers": 2}) as llm:
        admission, loop, real_channels = llm._front.admission, llm._front.loop, []
        for replica in loop.replicas:
            if replica.worker.channels:
                real_channels += replica.worker.channels
                replica.worker.channels = [connect_instant_rank(n == tp * (pp - 1)) for n in range(tp * pp)]
            else:
                replica.worker = InstantWorker()
        prompts = [
            [index % 2**15, index // 2**15] * 16
            for index in range((ROUNDS * batch_size + num_waiting) * pp * dp)
        ]
        loop.submit(admission.admit(prompts, SamplingParams(max_tokens=STEPS), default_kind=None))
        loop.step()
        means = []
        for _ in range(ROUNDS):
            start, first = time.thread_time(), llm.get_stats().num_steps
            while (count := llm.get_stats().num_steps - first) < STEPS * pp * dp:
                for _ in range(16):
                    loop.step()
            means.append((time.thread_time() - start) / count * 1e6)
        return statistics.median(means)


if __name__ == "__main__":
    with model_for("smollm2-135m") as folder:
        for batch_size in (1, 64, 1024):
            for num_waiting in (4 * batch_size, 100_000):
                mean = step_microseconds(folder, batch_size, num_waiting)
                print(f"{batch_size:>4} + {num_waiting:>6} waiting: {mean:,.0f} us")
        for sizes in ({"tp": 2}, {"pp": 2}, {"dp": 2}, {"tp": 2, "pp": 2}, {"tp": 8}):
            print(f"  64 + 256 waiting, {sizes}: {step_microseconds(folder, 64, 256, **sizes):,.0f} us")
