import io
import json
import shutil
import subprocess
import sys

import pytest

from engine import RequestError, SamplingParams
from engine.api.front import Front
from engine.cli.main import main
from engine.plugin import RequestHandler
from tests.lora.helpers import tuned
from tests.support.plugins import inline
from tests.support.reference import reference_logits
from tests.support.tiny import generate

EXACT = ["--device", "cpu", "--dtype=float32", "--num_gpu_blocks_override", "64"]
GREEDY = ["--temperature", "0", "--max-tokens", "7", "--ignore-eos"]
PARAMS = SamplingParams(temperature=0, max_tokens=7, ignore_eos=True)


@pytest.fixture
def run(capsys):
    def run(*words, status=0):
        capsys.readouterr()
        assert main([str(word) for word in words]) == status
        return capsys.readouterr()

    return run


def records(text):
    lines = [json.loads(line, parse_constant=pytest.fail) for line in text.split("\n") if line]
    return sorted(lines, key=lambda record: record["line"])


def test_help_and_listings_do_not_import_torch():
    script = """
import contextlib, sys, engine
engine.EngineArgs.add_cli_args(engine.FlexibleArgumentParser())
from engine.cli.main import main
for words in ("--help", "generate --help", "serve --help", "bench --help", "plugins", "matrix"):
    with contextlib.suppress(SystemExit):
        main(words.split())
assert not {"torch", "transformers", "numba"} & set(sys.modules)
"""
    shown = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert "--max-model-len N" in shown and "--temperature" in shown and "--cpu-offload-gb {auto,X}" in shown
    assert "--gpu-memory SIZE" in shown and "--pipeline-layers N,..." in shown
    assert "--max-tokens is 256" in " ".join(shown.split())


def test_one_prompt_streams_as_text(run, tiny, cpu_llm):
    expected = generate(cpu_llm, "the dog", PARAMS)[0].outputs[0].text
    assert run("generate", tiny.path, "--prompt", "the dog", *EXACT, *GREEDY).out == expected + "\n"
    chatted = cpu_llm.chat([{"role": "user", "content": "hi"}], PARAMS, use_tqdm=False)[0].outputs[0].text
    vllm_flags = ["-tp", "1", "--no-enable-prefix-caching", "--disable-log-stats", "--swap-space", "0"]
    assert (
        run("generate", "--model", tiny.path, "--chat", "-p", "hi", *EXACT, *GREEDY, *vllm_flags).out
        == chatted + "\n"
    )


def test_a_file_gives_a_record_for_every_line_good_or_bad(run, tiny, cpu_llm, tmp_path):
    lines = [
        {"id": 7, "prompt": "the dog"},
        {
            "messages": [{"role": "user", "content": "東京"}],
            "max_tokens": 2,
            "logprobs": 3,
            "allowed_token_ids": [5],
        },
        {"prompt": "z" * 300},
        {"prompt": "a", "temprature": 1},
        {"prompt": "a", "top_p": 9},
    ]
    (source := tmp_path / "in.jsonl").write_bytes(
        "\n".join(map(json.dumps, lines)).encode() + b'\n{oops\n"\xff"\n'
    )
    words = ["-i", source, "-o", tmp_path / "out.jsonl", "--logprobs-mode", "processed_logprobs"]
    assert "5 of 7 prompts failed" in run("generate", tiny.path, *words, *EXACT, *GREEDY, status=1).err
    first, second, *bad = records((tmp_path / "out.jsonl").read_text(encoding="utf-8"))
    assert (first["extra"], first["prompt"]) == ({"id": 7}, "the dog")
    assert first["outputs"][0]["text"] == generate(cpu_llm, "the dog", PARAMS)[0].outputs[0].text
    assert second["outputs"][0]["token_ids"] == [5, 5]
    causes = ["maximum context length", "'temperature'", "top_p", "not valid JSON", "not valid Unicode"]
    assert [cause in record["error"] for cause, record in zip(causes, bad, strict=True)] == [True] * 5


def test_results_are_on_disk_as_they_finish_and_ctrl_c_keeps_them(run, tiny, tmp_path, monkeypatch):
    (source := tmp_path / "in.jsonl").write_text('{"prompt": "slow", "max_tokens": 200}\n"quick"\n')
    destination, step = tmp_path / "out.jsonl", Front.step

    def step_until_written(self, deliver):
        if destination.read_text(encoding="utf-8"):
            raise KeyboardInterrupt
        step(self, deliver)

    monkeypatch.setattr(Front, "step", step_until_written)
    run("generate", tiny.path, "-i", source, "-o", destination, *EXACT, *GREEDY, status=130)
    assert [record["prompt"] for record in records(destination.read_text(encoding="utf-8"))] == ["quick"]


def test_lora_applies_to_generate_and_to_chat(run, tiny, cpu_llm, tmp_path, monkeypatch):
    """Its rank is above what enable_lora alone makes room for."""
    adapter, chat = tuned(tmp_path, tiny.model, r=20, lora_alpha=30), [{"role": "user", "content": "hi"}]
    (plain,) = cpu_llm.chat(chat, PARAMS, use_tqdm=False)
    tokens = list(plain.prompt_token_ids)
    for _ in range(PARAMS.max_tokens):
        tokens.append(reference_logits(adapter.model, tokens)[-1].argmax().item())
    expected = tiny.tokenizer.decode(tokens[-PARAMS.max_tokens :], skip_special_tokens=True)
    assert expected != plain.outputs[0].text

    flags = ["--lora", tmp_path, *EXACT, *GREEDY]
    assert run("generate", tiny.path, "--chat", "-p", "hi", *flags).out == expected + "\n"
    monkeypatch.setattr(sys, "stdin", io.StringIO("hi\n"))
    assert run("chat", tiny.path, *flags).out == expected + "\n"
    assert "above max_lora_rank=8" in run("chat", tiny.path, *flags, "--max-lora-rank", 8, status=1).err


def test_chat_keeps_the_conversation(run, tiny, cpu_llm, monkeypatch):
    def answer(*turns):
        roles = ["system", "user", "assistant", "user"]
        messages = [
            {"role": role, "content": turn} for role, turn in zip(roles, ("be", *turns), strict=False)
        ]
        return cpu_llm.chat(messages, PARAMS, use_tqdm=False)[0].outputs[0].text

    monkeypatch.setattr(sys, "stdin", io.StringIO(f"hi\n\n/help\n{'z' * 300}\nso\n/reset\nso\n"))
    shown = run("chat", tiny.path, "--system-prompt", "be", *EXACT, *GREEDY)
    assert shown.out == f"{answer('hi')}\n{answer('hi', answer('hi'), 'so')}\n{answer('so')}\n"
    assert "maximum context length" in shown.err and "/exit" in shown.err


def test_plan_takes_a_plugins_flags(run, tiny, cpu_llm):
    words = ["plan", tiny.path, *EXACT, "--plugins", "tests.support.plugins.steer", "--steer-by", "-1.5"]
    plan = json.loads(run(*words, "--json").out)
    assert (plan["weight_bytes"], plan["kv_tokens"]) == (cpu_llm.plan.weight_bytes, 1024)
    assert "prefix_caching, steer" in run(*words).out


def test_plan_refuses_the_adapter_that_a_run_would(run, tiny, tmp_path, no_weights_read):
    tuned(tmp_path, tiny.model, r=20, use_dora=True)
    words = ["plan", tiny.path, "--lora", tmp_path, "--gpu-memory", "8GiB", "--max-lora-rank"]
    assert "lora" in run(*words, 20).out
    assert "above max_lora_rank=8" in run(*words, 8, status=1).err


def test_plan_takes_a_shape_unless_a_folder_has_its_name(run, tiny, tmp_path, monkeypatch):
    words = ["plan", "smollm2-135m", "--json", "--gpu-memory"]
    plan = json.loads(run(*words, "8GiB").out)
    assert (plan["model"], plan["weight_bytes"] // 10**6) == ("smollm2-135m", 269)
    error = run(*words, "300MiB", status=1).err
    assert error.startswith("engine: error: smollm2-135m needs") and "the driver" in error
    assert "gpu_memory_utilization" not in error
    shutil.copytree(tiny.path, tmp_path / "smollm2-135m")
    monkeypatch.chdir(tmp_path)
    assert json.loads(run(*words, "8GiB").out)["weight_bytes"] < 10**7


def test_plan_says_that_a_length_among_the_overrides_does_nothing(run, tiny, caplog):
    run("plan", tiny.path, *EXACT, "--hf-overrides", '{"max_model_len": 9}')
    assert caplog.text.count("no effect within hf_overrides") == 1


def test_a_lines_argument_goes_to_its_plugin_or_is_refused(run, tiny, tmp_path, monkeypatch):
    class Handler(RequestHandler):
        feature = argument = "mood"

        def admit(self, value):
            if value:
                raise RequestError(f"Got {value}.")

    moody = inline.plugin(
        "Moody",
        engine_handle_requests=lambda: Handler(),
        engine_expect_argument=lambda name: {} if name == "tone" else None,
    )
    monkeypatch.setattr(inline, "Moody", moody, raising=False)
    lines = [{"prompt": "a", "id": 1}, {"prompt": "a", "Mood": [1, 2]}, {"prompt": "a", "tone": 3}]
    (source := tmp_path / "in.json").write_text(json.dumps(lines))
    words = ["-i", source, "--plugins", f"{inline.__name__}:Moody", *EXACT, *GREEDY]
    plain, applied, refused = records(run("generate", tiny.path, *words, status=1).out)
    assert "error" not in plain and applied["error"] == "Got [1, 2]." and "takes tone" in refused["error"]


def test_bench_reports_every_case(run, tiny):
    sizes = ["--batch-sizes", 1, 3, "--prompt-tokens", 9, "--output-tokens", 30, "--prefill-tokens", 40]
    report = json.loads(run("bench", tiny.path, *EXACT, *sizes, "--offline-requests", 5, "--repeats", 1).out)
    cases = [(result["case"], result["sequences"]) for result in report["results"]]
    assert cases == [("decode", 1), ("decode", 3), ("prefill", 1), ("offline", 5)]
    assert all(isinstance(result["share_of_limit"], float) for result in report["results"])


def test_each_failure_is_one_line(run, tiny, tmp_path):
    cut = shutil.copytree(tiny.path, tmp_path / "cut")
    (cut / "model.safetensors").write_bytes((cut / "model.safetensors").read_bytes()[:-9])
    (prompts := tmp_path / "prompts.txt").write_text("a\n")
    for words, cause in (
        ([tmp_path / "absent", "-p", "a"], "There is no folder"),
        ([cut, "-p", "a", "-o", prompts], "model.safetensors is truncated"),
        ([tiny.path, "-p", "a", "--hf-overrides", '{"model_type": "novel"}'], "'novel' is not supported"),
        ([tiny.path, "-p", "a", "--kv-cache-memory-bytes", "900TB"], "lower kv_cache_memory_bytes"),
        ([tiny.path, "-p", "a", "--top-k", "2.5"], "top_k"),
        ([tiny.path, "-p", ""], "empty"),
        ([tiny.path, "-i", tmp_path / "absent.txt"], "cannot be read"),
        ([tiny.path, "-i", prompts, "-o", prompts], "would overwrite the prompts"),
        ([tiny.path, "-i", prompts, "-o", tmp_path / "no" / "out"], "cannot be written"),
        (["-p", "a"], "Name the model, right after"),
        ([tiny.path, "--model", tiny.path, "-p", "a"], "Name the model once"),
        ([tiny.path, "-p", "a", "--hf-token", "hf_secret"], "HF_TOKEN"),
        ([tiny.path, "-p", "a", "--plugins", "absent_plugin"], "PYTHONPATH"),
    ):
        (line,) = run("generate", *words, "--device", "cpu", status=1).err.splitlines()
        assert line.startswith("engine: error: ") and cause in line and "hf_secret" not in line
    assert prompts.read_text() == "a\n"


def test_an_unknown_flag_gets_the_nearest(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["generate", "model", "-p", "a", "--max-model-length", "9"])
    assert (
        capsys.readouterr().err
        == "engine: error: Unknown argument '--max-model-length'. Did you mean '--max-model-len'?\n"
    )


def test_a_missing_prompt_is_one_line(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["generate", "model", "Hello"])
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("engine: error: ") and "--prompt" in line
