import numpy as np
import pytest

from engine import RequestError, SamplingParams


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"temperature": float("nan")}, "temperature: should be a finite"),
        ({"temperature": float("inf")}, "temperature"),
        ({"temperature": -1}, "temperature"),
        ({"top_k": 2.5}, r"top_k: should be a valid integer.*\(got 2.5\)"),
        ({"top_p": 0}, "top_p"),
        ({"min_p": 1.1}, "min_p"),
        ({"seed": 2**64}, "seed"),
        ({"presence_penalty": 3}, "presence_penalty"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"min_tokens": 17}, "above max_tokens=16"),
        ({"n": 0}, "n: "),
        ({"n": 2, "temperature": 0}, "equal completions"),
        ({"stop": [""]}, "stop"),
        ({"stop": "x", "detokenize": False}, "detokenize=True"),
        ({"logit_bias": {1: float("nan")}}, "logit_bias"),
        ({"allowed_token_ids": []}, "allowed_token_ids"),
        ({"logprob_token_ids": list(range(257))}, "at most 256"),
        ({"best_of": 3, "n": 2}, "best_of is not supported: n draws"),
        ({"thinking_token_budget": 9}, "max_tokens limits"),
        ({"logits_processors": [print]}, "logprob_token_ids.*allowed_token_ids"),
        (
            {"structured_outputs": {"json": {}, "regex": "a"}},
            "structured_outputs: Exactly one of json, regex",
        ),
        ({"structured_outputs": {"json_object": False}}, "structured_outputs: Exactly one of"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice: List should have at least 1"),
        ({"structured_outputs": {"json": "{"}}, "structured_outputs.json: the schema is not JSON"),
        ({"structured_outputs": {"structural_tag": "a"}}, "structured_outputs: 'structural_tag' is not supp"),
        ({"structured_outputs": {"choices": ["a"]}}, "Did you mean 'choice'"),
        ({"guided_decoding": {"json": {}}}, "structured_outputs has taken its place"),
        ({"temprature": 1}, "Did you mean 'temperature'"),
    ],
)
def test_refusals_name_the_parameter(values, message):
    with pytest.raises(RequestError, match=message) as error:
        SamplingParams(**values)
    assert isinstance(error.value, ValueError)


def test_values_as_scripts_write_them():
    params = SamplingParams(
        stop="\n",
        stop_token_ids=None,
        top_k=np.int64(4),
        top_p=np.float32(0.5),
        seed=-1,
        logit_bias={"5": 1},
        logits_processors=None,
        best_of=1,
        spaces_between_special_tokens=False,
    )
    assert (params.stop, params.stop_token_ids, params.top_k, params.top_p) == (["\n"], [], 4, 0.5)
    assert (params.seed, params.logit_bias) == (None, {5: 1.0})
    params.clone().stop.append("x")
    assert params.stop == ["\n"]
