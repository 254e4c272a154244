"""lm-evaluation-harness scores SmolLM2 through the server as it does through transformers."""

import pytest

from tests.support.server import Server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    ("The capital of France is", ["Paris", "a kind of cheese", "Berlin."]),
    ("Two plus two makes", ["four", "twenty-two", "五"]),
    ("She ordered a café au", ["lait", "chocolat 🍫", "revoir"]),
    ("def add(a, b):\n    return a +", ["b", "a\n\nprint(add)", "1"]),
]


@pytest.mark.hub
def test_log_likelihoods_equal_those_of_its_own_back_end(tmp_path):
    lm_eval = pytest.importorskip("lm_eval")
    import datasets
    from lm_eval.tasks import TaskManager

    rows = [{"question": question, "choices": choices} for question, choices in QUESTIONS]
    task = {
        "task": "local",
        "custom_dataset": lambda **_: datasets.DatasetDict(test=datasets.Dataset.from_list(rows)),
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }

    def evaluate(back_end, **arguments):
        manager = TaskManager(include_defaults=False)
        results = lm_eval.simple_evaluate(
            back_end,
            arguments,
            [dict(task)],
            batch_size=5,
            device="cpu",
            task_manager=manager,
            bootstrap_iters=0,
        )
        return [answer for sample in results["samples"]["local"] for answer in sample["filtered_resps"]]

    options = {"device": "cpu", "dtype": "float32", "max_model_len": 256, "enforce_eager": True}
    with Server(MODEL, tmp_path, with_hazards=False, **options) as server:
        expected = evaluate("hf", pretrained=MODEL, dtype="float32")
        url = f"{server.wait_ready().url}/v1/completions"
        for tokenizer in ("huggingface", "remote"):
            found = evaluate("local-completions", model=MODEL, base_url=url, tokenizer_backend=tokenizer)
            assert [value for value, _ in found] == pytest.approx([value for value, _ in expected], abs=1e-3)
            assert [is_greedy for _, is_greedy in found] == [is_greedy for _, is_greedy in expected]
    assert len(expected) == 12
    assert {is_greedy for _, is_greedy in expected} == {True, False}
