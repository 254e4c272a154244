"""Five set-ups, F1 to F5, in which people have seen other engines fail, run from the scripts in `examples/`.

The models are tiny, but of the same architecture and format. The tests add only the device, a cap on a GPU's
memory, logprobs to compare, and for servers a free port of the loopback.
"""

import os
import runpy
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

import engine
from engine import LLM
from engine.testing import random_model
from engine.testing.samples import load_reference
from tests.formats.samples import aqlm_sample, awq_sample, gptq_sample
from tests.formats.test_bitsandbytes import load_in_4_bits
from tests.gguf_files.writing import gguf_sample
from tests.lora.helpers import tuned
from tests.support.families import tiny_family
from tests.support.guard import guarded
from tests.support.plugins import hazard
from tests.support.processes import workers_of
from tests.support.reference import assert_matches, reference_logits, reference_logprobs, reported_logprobs
from tests.support.server import Server, is_gone, read_answer, wait_until
from tests.support.tiny import random_prompts
from tests.support.tokenizers import EOS

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"
GPU_CAP = {"gpu_memory": "3GiB"}
# The script's own is checked as closely as its rounding allows.
DTYPES = pytest.mark.parametrize("dtype", [{}, {"dtype": "float32"}], ids=["own dtype", "float32"])


@pytest.fixture
def run_script(device, monkeypatch):
    """Runs a Python example in this process, with further options for its engine, and tells what it did."""

    def run_script(name, *arguments, **more):
        seen = SimpleNamespace()

        class Observed(LLM):
            def __init__(self, model, **options):
                seen.options = options | {"device": device} | (GPU_CAP if device == "cuda" else {}) | more
                super().__init__(model, **seen.options)

            def generate(self, prompts, params, **keywords):
                seen.params = params.model_copy(update={"logprobs": 5})
                seen.outputs, seen.plan = super().generate(prompts, seen.params, **keywords), self.plan
                return seen.outputs

        monkeypatch.setattr(engine, "LLM", Observed)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return seen

    return run_script


class ScriptedServer(Server):
    """The server that a shell example starts. On a GPU, its ranks share the card."""

    def __init__(self, name, model, scratch, device, num_ranks, *flags, **options):
        # The package need not be installed with its command.
        (command := scratch / "engine").write_text(
            f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m engine "$@"\n'
        )
        command.chmod(0o700)
        self.command = "env", f"PATH={scratch}:{os.environ['PATH']}", "sh", EXAMPLES / name
        options |= {"host": "127.0.0.1", "device": device}
        if device == "cuda":
            options |= GPU_CAP | {"device": "cuda:" + ",".join("0" * num_ranks), "max_num_seqs": 8}
        super().__init__(model, scratch, *flags, with_hazards=False, **options)


def with_tokenizer(sample, tiny):
    for file in [*tiny.path.glob("tokenizer*"), *tiny.path.glob("chat_template*")]:
        shutil.copy(file, sample.model)
    return sample


def is_within_rounding(found, expected, everything):
    return (found - expected).abs().median() < everything.std() / 20


def agrees(model, output):
    found, places = reported_logprobs(output)
    expected = reference_logprobs(model, output.prompt_token_ids, output.outputs[0].token_ids)
    return is_within_rounding(found, expected[places], expected)


def assert_agree(model, outputs, dtype):
    if dtype == "float32":
        assert_matches(model, outputs)
    assert all(agrees(model, output) for output in outputs)


def assert_serves(server, sample):
    (prompt,), name = random_prompts(60), server.client.models.list().data[0].id
    answer = server.client.completions.create(model=name, prompt=prompt, echo=True, logprobs=1, max_tokens=3)
    logprobs = reference_logits(load_reference(sample.reference), prompt).log_softmax(1)
    expected = logprobs[range(59), prompt[1:]]
    found = expected.new_tensor(answer.choices[0].logprobs.token_logprobs[1:60])
    assert is_within_rounding(found, expected, expected)


def assert_stops(server, num_ranks):
    processes = psutil.Process(server.process.pid).children(recursive=True)
    assert len(workers_of(server.process.pid)) == num_ranks
    server.process.terminate()
    assert server.process.wait(60) == 0
    wait_until(lambda: all(map(is_gone, processes)), 10)


@DTYPES
@pytest.mark.parametrize("flags", [[], ["--nf4"]], ids=["dense", "nf4"])
def test_f1_an_adapter_on_an_offloaded_gemma_2(flags, dtype, run_script, device, tmp_path):
    """An adapter's buffers must not follow the base weights to the host, out of a GPU kernel's reach."""
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4}
    tiny = tiny_family(
        tmp_path / "base", "gemma2", 32, stored_dtype=torch.bfloat16, max_position_embeddings=4096, **sizes
    )
    base = load_in_4_bits(tiny.path, device) if flags else tiny.model
    adapter = tuned(tmp_path / "adapter", base, r=64, lora_alpha=64)
    with guarded(device) as guard:
        seen = run_script(
            "lora_with_offload.py", tiny.path, "--adapter", adapter.folder, *flags, plugins=guard, **dtype
        )

    adapted, plain = seen.outputs
    assert_agree(adapter.model, [adapted], seen.plan.dtype)
    assert_agree(base, [plain], seen.plan.dtype)
    assert not agrees(base, adapted), "the adapter is too weak to test"
    assert ("bitsandbytes" in seen.plan.formats) == bool(flags)
    assert seen.plan.offloaded_bytes > seen.plan.weight_bytes / 2


@DTYPES
def test_f2_gemma_where_another_library_has_patched_torch(dtype, run_script, tmp_path):
    """Token ids must not land on torch's default device while the embedding is on another."""
    tiny = tiny_family(tmp_path, "gemma", stored_dtype=torch.bfloat16)
    try:
        seen = run_script("generate_with_patched_torch.py", tiny.path, **dtype)
        left = torch.get_default_device().type, torch.get_default_dtype(), torch.is_grad_enabled()
    finally:
        torch.set_default_device(None)
        torch.set_default_dtype(torch.float32)
        torch.set_grad_enabled(True)

    assert left == ("cuda" if torch.cuda.is_available() else "meta", torch.float16, False)
    assert len(seen.outputs) == 4
    assert_agree(tiny.model, seen.outputs, seen.plan.dtype)


@pytest.fixture(scope="module")
def aqlm_llama(tiny, tmp_path_factory):
    model = random_model(head_dim=32, max_position_embeddings=8192)
    return with_tokenizer(aqlm_sample(tmp_path_factory.mktemp("aqlm"), model, 1, 16), tiny)


@pytest.mark.parametrize("name", ["aqlm", "gguf"])
def test_f3_a_quantized_llama_is_served_from_two_cards_with_offload(name, aqlm_llama, tiny, device, tmp_path):
    """Packed weights, tensor parallelism and offload must work all at once."""
    sample, model, options = aqlm_llama, f"{aqlm_llama.model}/", {}
    if name == "gguf":
        sample = gguf_sample(tmp_path, ["Q4_0"], random_model(head_dim=32, max_position_embeddings=8192))
        model, options = sample.model, {"quantization": "gguf", "tokenizer": tiny.path}
    with ScriptedServer("serve_70b_on_two_gpus.sh", model, tmp_path, device, 2, **options) as server:
        assert_serves(server.wait_ready(), sample)
        assert server.client.models.list().data[0].id == "llama3.1-70b"
        assert server.log.count("on the host\n") == 2
        assert_stops(server, 2)


def test_f3_a_rank_that_fails_to_start_gives_its_cause_and_leaves_nothing(aqlm_llama, device, tmp_path):
    """The server must not die mute, nor leave processes or shared memory behind."""
    (orders := tmp_path / "orders").mkdir()
    for order in ("hold", "refuse"):
        hazard.leave_order(orders, order)
    options = {"plugins": hazard.__name__, "orders": orders, "victim": 1}
    with ScriptedServer(
        "serve_70b_on_two_gpus.sh", aqlm_llama.model, tmp_path, device, 2, **options
    ) as server:
        server._wait(lambda: len(workers_of(server.process.pid)) == 2)
        processes = psutil.Process(server.process.pid).children(recursive=True)
        mapped = {each.path for process in processes for each in process.memory_maps()}
        (orders / "hold").unlink()
        assert server.process.wait(120) == 1
        assert "ZeroDivisionError: planted at start-up" in server.log.splitlines()[-1]
        wait_until(lambda: all(map(is_gone, processes)), 10)
        assert not any(Path(path).exists() for path in mapped if path.startswith("/dev/shm"))


@pytest.fixture(scope="module")
def gptq_qwen2(tiny, tmp_path_factory):
    """Packed as Qwen's own are. Its reference does not hold the scores of a long prompt all at once."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = random_model("qwen2", max_position_embeddings=16384, **sizes)
    # So that answers stop after dozens of tokens rather than thousands.
    model.lm_head.weight.data[EOS] *= 6
    sample = with_tokenizer(
        gptq_sample(tmp_path_factory.mktemp("gptq"), model, group_size=128, sym=True), tiny
    )
    reference = load_reference(sample.reference)
    reference.set_attn_implementation("sdpa")
    return SimpleNamespace(model=sample.model, reference=reference)


def test_f4_long_prompts_on_a_gptq_qwen2_run_to_a_stop_or_to_the_end_of_the_context(gptq_qwen2, run_script):
    """A large batch of long prompts must not make a kernel stray, nor `max_tokens` overrun the context."""
    seen = run_script("generate_long_batch.py", gptq_qwen2.model)
    assert [len(output.prompt_token_ids) for output in seen.outputs] == [2000] * 25
    assert {output.outputs[0].token_ids[-1] for output in seen.outputs} == {EOS}
    assert_agree(gptq_qwen2.reference, seen.outputs, seen.plan.dtype)

    with LLM(gptq_qwen2.model, **seen.options) as llm:
        (output,) = llm.generate(random_prompts(8192 - 5), seen.params.model_copy(update={"min_tokens": 5}))
    assert (len(output.outputs[0].token_ids), output.outputs[0].finish_reason) == (5, "length")
    assert_agree(gptq_qwen2.reference, [output], seen.plan.dtype)


def test_f4_its_server_outlives_an_illegal_memory_access(gptq_qwen2, device, tmp_path):
    """The calls in flight and those that follow must be answered, and the first cause stay on show."""
    options = {"device": device, "enforce_eager": True} | (GPU_CAP if device == "cuda" else {})
    prompts = random_prompts(1000, 15000, 3000)
    body = {"max_tokens": 8, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
    with Server(gptq_qwen2.model, tmp_path, **options) as server:
        server.wait_ready().order("pace", 0.5)
        calls = [server.send("/v1/completions", body | {"prompt": prompt}) for prompt in prompts[:2]]
        server.wait_for_load(running=2)
        server.order("once", "stray")
        wait_until(lambda: server.health()["first_fault"])
        server.order("pace", 0)
        calls.append(server.send("/v1/completions", body | {"prompt": prompts[2]}))
        choices = [read_answer(call).json["choices"][0] for call in calls]
        health = server.health()

    assert (health["status"], health["restarts"]) == ("ready", 1)
    assert ("SIGSEGV" if device == "cpu" else "illegal memory access") in health["first_fault"]["cause"]
    for prompt, choice in zip(prompts, choices, strict=True):
        expected = reference_logprobs(gptq_qwen2.reference, prompt, choice["token_ids"])[-9:-1]
        found = torch.tensor(choice["logprobs"]["token_logprobs"])
        assert is_within_rounding(found, expected[range(8), choice["token_ids"]], expected)


def test_f5_an_awq_mixtral_on_four_cards_as_one_copy_and_as_two(tiny, device, tmp_path):
    """A pipeline must take quantized experts, and whoever wanted two copies must be told how to get them."""
    model = random_model("mixtral", head_dim=32, num_local_experts=4)
    sample = with_tokenizer(awq_sample(tmp_path, model), tiny)
    script = "serve_mixtral_on_four_gpus.sh", sample.model, tmp_path, device, 4
    with ScriptedServer(*script) as server:
        assert_serves(server.wait_ready(), sample)
        ranks = "GPUs" if device == "cuda" else "CPU processes"
        assert f"one copy over 4 {ranks}; for two copies use `-tp 2 -dp 2`" in server.log
        assert_stops(server, 4)

    with ScriptedServer(*script, "-pp", "1", "-dp", "2") as server:
        assert_serves(server.wait_ready(), sample)
        workers_of(server.process.pid)[0].kill()
        health = wait_until(lambda: (health := server.health())["last_fault"] and health)
        assert (health["status"], health["replicas"]) == ("ready", 2)
        assert_serves(server, sample)
        wait_until(lambda: server.health()["ready_replicas"] == 2)
        assert_stops(server, 4)
