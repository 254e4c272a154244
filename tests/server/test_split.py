"""Command lines for several cards, as people have typed them for other engines, on tiny models.

Only the host and the port differ, and on a GPU the ranks are told to share it.
"""

import shutil

import psutil
import pytest

from engine.testing import random_model
from engine.testing.samples import load_reference
from tests.formats.samples import aqlm_sample, awq_sample
from tests.gguf_files.writing import gguf_sample
from tests.support.processes import workers_of
from tests.support.reference import reference_logits
from tests.support.server import Server, is_gone, wait_until
from tests.support.tiny import random_prompts

OFFLOADED_70B = (
    "--max-model-len 8192 --quantization {} -tp 2 --host 127.0.0.1 --port 8050 "
    "--served-model-name llama3.1-70b --disable-custom-all-reduce --cpu-offload-gb 10"
)
MIXTRAL = "--tensor-parallel-size 2 --pipeline-parallel-size 2"


def serve(sample, folder, flags, tiny, device, num_ranks):
    if sample.model.is_dir():
        for file in tiny.path.glob("tokenizer*"):
            shutil.copy(file, sample.model)
        model, options = f"{sample.model}/", {}
    else:
        model, options = sample.model, {"tokenizer": tiny.path}
    if device == "cuda":
        options |= {"device": "cuda:" + ",".join("0" * num_ranks), "gpu_memory": "3GiB", "max_num_seqs": 8}
    return Server(model, folder, *flags.split(), with_hazards=False, **options).wait_ready()


def assert_serves(server, sample):
    """With its own choice of dtype, so as closely as rounding allows."""
    (prompt,), name = random_prompts(60), server.client.models.list().data[0].id
    answer = server.client.completions.create(model=name, prompt=prompt, echo=True, logprobs=1, max_tokens=3)
    expected = reference_logits(load_reference(sample.reference), prompt).log_softmax(1)[
        range(59), prompt[1:]
    ]
    found = expected.new_tensor(answer.choices[0].logprobs.token_logprobs[1:60])
    assert (found - expected).abs().median() < expected.std() / 20


def assert_stops(server, num_ranks):
    processes = psutil.Process(server.process.pid).children(recursive=True)
    assert len(workers_of(server.process.pid)) == num_ranks
    server.process.terminate()
    assert server.process.wait(60) == 0
    wait_until(lambda: all(map(is_gone, processes)), 10)


@pytest.mark.parametrize("name", ["aqlm", "gguf"])
def test_a_quantized_llama_on_two_cards_with_offload(name, tiny, device, tmp_path):
    model = random_model(head_dim=32, max_position_embeddings=8192)
    sample = aqlm_sample(tmp_path, model, 1, 16) if name == "aqlm" else gguf_sample(tmp_path, ["Q4_0"], model)
    with serve(sample, tmp_path, OFFLOADED_70B.format(name), tiny, device, 2) as server:
        assert_serves(server, sample)
        assert server.client.models.list().data[0].id == "llama3.1-70b"
        assert server.log.count("on the host\n") == 2
        assert_stops(server, 2)


def test_awq_mixtral_on_four_cards_as_one_copy_and_as_two(tiny, device, tmp_path):
    sample = awq_sample(tmp_path, random_model("mixtral", head_dim=32, num_local_experts=4))
    with serve(sample, tmp_path, MIXTRAL, tiny, device, 4) as server:
        ranks = "GPUs" if device == "cuda" else "CPU processes"
        assert f"one copy over 4 {ranks}; for two copies use `-tp 2 -dp 2`" in server.log
        assert_serves(server, sample)
        assert_stops(server, 4)

    with serve(sample, tmp_path, "-tp 2 -dp 2", tiny, device, 4) as server:
        assert_serves(server, sample)
        workers_of(server.process.pid)[0].kill()
        health = wait_until(lambda: (health := server.health())["last_fault"] and health)
        assert (health["status"], health["replicas"]) == ("ready", 2)
        assert_serves(server, sample)
        wait_until(lambda: server.health()["ready_replicas"] == 2)
        assert_stops(server, 4)
