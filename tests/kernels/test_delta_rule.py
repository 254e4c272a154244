"""Every kernel set's gated delta rule against transformers."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn import functional
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from engine.kernels import DeltaRule
from engine.kernels.cpu.recording import Recording
from tests.kernels.batches import randn
from tests.kernels.conftest import _triton_kernels
from tests.kernels.delta_steps import Heads, advance, make_step

# Of an error's root mean square, relative to that of the expected values. No single error may exceed _PEAK
# times as much. In 16 bits, a result has passed through about nine roundings.
TOLERANCE = {torch.float32: 4e-6, torch.float16: 2**-9, torch.bfloat16: 2**-6}
_PEAK = 16
AWKWARD = Heads(2, 6, 24, 72, taps=3)
SMALL = Heads(1, 2, 16, 16)
# New and resumed sequences on both sides of every threshold. Slots 0 and 1 are snapshots.
MIXED_RUNS = [(1, 2, 2), (66, -1, 3), (2, 0, 4), (17, 0, 5), (1, -1, 6), (16, 7, 7), (65, 8, 8), (1, 1, 9)]


class Subject:
    def __init__(self, run, dtype=torch.float32):
        self._run, self.dtype = run, dtype

    def __call__(self, step):
        return self._run(*step.to("cpu"))


@pytest.fixture(
    params=[
        "torch",
        "numba",
        "interpreter-float32",
        "interpreter-float16",
        *(pytest.param(f"cuda-{name}", marks=pytest.mark.gpu) for name in ("float32", "float16", "bfloat16")),
    ]
)
def subject(request):
    if "-" not in request.param:
        return Subject(partial(advance, request.param))
    kernels = _triton_kernels(request)
    return Subject(partial(kernels.call, advance, "triton"), kernels.dtype)


def expect(heads, step):
    """What transformers' token-by-token function gives in float32."""
    rule, recent_inputs, memories = step.rule, step.recent_inputs.clone(), step.memories.clone()
    norm = qwen.Qwen3_5RMSNormGated(heads.value_size, rule.eps).to(rule.norm.device).requires_grad_(False)
    norm.weight.copy_(rule.norm)
    qkv, z = step.qkvz.float().tensor_split([len(rule.convolution)], 1)
    out = torch.zeros_like(z)
    for first, count, source, target in step.runs[step.runs[:, 1] > 0].tolist():
        rows = slice(first, first + count)
        recent = recent_inputs[source].T[None].clone()
        recent = recent if source >= 0 else torch.zeros_like(recent)
        mixed = qwen.causal_conv1d_update(qkv[rows].T[None], recent, rule.convolution, None, "silu")
        q, k, v = mixed.mT.split(heads.widths[:3], 2)
        q, k = (
            x.unflatten(2, (heads.keys, -1)).repeat_interleave(heads.values // heads.keys, 2) for x in (q, k)
        )
        b, a = step.ba[None, rows].float().chunk(2, 2)
        read, memory = qwen.torch_recurrent_gated_delta_rule(
            q,
            k,
            v.unflatten(2, (heads.values, -1)),
            g=-rule.log_decay_rates.exp() * functional.softplus(a + rule.step_biases),
            beta=b.sigmoid(),
            initial_state=memories[None, source].clone() if source >= 0 else None,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        out[rows] = norm(read[0], z[rows].view_as(read[0])).flatten(1)
        recent_inputs[target], memories[target] = recent[0].T, memory[0]
    return out, recent_inputs, memories


def assert_near(actual, expected, tolerance):
    error, typical = actual.double() - expected.double(), _root_mean_square(expected)
    assert _root_mean_square(error) / typical <= tolerance
    assert (error.abs() / (typical + expected.abs())).max() <= _PEAK * tolerance


def _root_mean_square(x):
    return x.double().square().mean().sqrt()


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def check(subject, heads, step, error_growth=1):
    tolerance = error_growth * TOLERANCE[subject.dtype]
    (out, recent_inputs, memories), expected = subject(step), expect(heads, step)
    assert out.dtype == subject.dtype
    assert not out[step.layout.sequences < 0].any()
    assert_identical(recent_inputs, expected[1])
    is_target = torch.zeros(len(memories), dtype=torch.bool)
    for first, count, _, target in step.runs[step.runs[:, 1] > 0].tolist():
        assert_near(out[first : first + count], expected[0][first : first + count], tolerance)
        assert_near(memories[target], expected[2][target], tolerance)
        is_target[target] = True
    assert_identical(memories[~is_target], step.memories[~is_target])


def test_the_reference_is_transformers_layer():
    config = qwen.Qwen3_5TextConfig(
        hidden_size=32,
        linear_num_key_heads=AWKWARD.keys,
        linear_num_value_heads=AWKWARD.values,
        linear_key_head_dim=AWKWARD.key_size,
        linear_value_head_dim=AWKWARD.value_size,
        linear_conv_kernel_dim=AWKWARD.taps,
    )
    layer, x = qwen.Qwen3_5GatedDeltaNet(config, 0).requires_grad_(False), randn(70, 32)
    for seed, parameter in enumerate(layer.parameters()):
        parameter.copy_(randn(*parameter.shape, seed=seed) / 3)
    step = make_step(AWKWARD, [(len(x), -1, 0)])._replace(
        qkvz=torch.cat([layer.in_proj_qkv(x), layer.in_proj_z(x)], 1),
        ba=torch.cat([layer.in_proj_b(x), layer.in_proj_a(x)], 1),
        rule=DeltaRule(layer.conv1d.weight[:, 0], layer.A_log, layer.dt_bias, layer.norm.weight, 1e-6),
    )
    assert_near(layer.out_proj(advance("torch", *step)[0]), layer(x[None])[0], TOLERANCE[torch.float32])


def test_a_recording_follows_its_runs_and_refuses_those_outside_its_tensors():
    step = make_step(SMALL, [(1, 0, 0), (1, 1, 1)])
    recording = Recording(lambda: advance("numba", *step)[0])
    step.runs.copy_(torch.tensor([[0, 2, 1, 2], [0, 0, 0, 0]]))
    expected = expect(SMALL, step)
    recording.replay()
    assert_near(recording.output, expected[0], TOLERANCE[torch.float32])
    assert_near(step.memories, expected[2], TOLERANCE[torch.float32])
    for run in [1, 2, 0, 0], [-1, 1, 0, 0], [0, 1, 3, 0], [0, 1, 0, 3], [0, 1, 0, -1]:
        step.runs[0] = torch.tensor(run)
        with pytest.raises(IndexError, match="outside its tensors"):
            recording.replay()


def test_a_mixed_step(subject):
    heads = Heads(1, 2, 24, 16)
    check(subject, heads, make_step(heads, MIXED_RUNS, subject.dtype, padding=2))


def test_awkward_sizes(subject):
    check(subject, AWKWARD, make_step(AWKWARD, [(1, 0, 0), (20, 1, 1)], subject.dtype))


def test_chunks_equal_the_whole(subject):
    whole = make_step(SMALL, [(90, -1, 0)], subject.dtype)
    states, outs = whole[3:5], []
    for start, end in (0, 1), (1, 3), (3, 70), (70, 71), (71, 90):
        step = make_step(SMALL, [(end - start, 0 if start else -1, 0)], subject.dtype)
        step = step._replace(qkvz=whole.qkvz[start:end], ba=whole.ba[start:end])
        out, *states = subject(step._replace(recent_inputs=states[0], memories=states[1]))
        outs.append(out)
    expected = expect(SMALL, whole)
    assert_near(torch.cat(outs), expected[0], TOLERANCE[subject.dtype])
    assert_near(states[1][0], expected[2][0], TOLERANCE[subject.dtype])


def test_more_long_runs_than_run_abreast(subject):
    heads = Heads(1, 1, 16, 16)
    check(subject, heads, make_step(heads, [(17, -1, slot) for slot in range(10)], subject.dtype))


def test_weak_decays_after_strong_ones(subject):
    step = make_step(SMALL, [(100, 0, 0), (4, 1, 1)], subject.dtype)
    step.ba[:, SMALL.values :] -= 6
    step.ba[[3, 4, 70, 102], SMALL.values :] = 3000
    check(subject, SMALL, step._replace(rule=replace(step.rule, log_decay_rates=torch.tensor([1.0, 3.0]))))


def test_a_key_that_repeats_and_never_decays(subject):
    step = make_step(SMALL, [(128, -1, 0)], subject.dtype)
    keys = sum(SMALL.widths[:2])
    step.qkvz[:, :keys] = step.qkvz[0, :keys].clone()
    step.ba[:, : SMALL.values], step.ba[:, SMALL.values :] = 9, -30
    # A tile's 64 updates cancel each other, but their roundings add to the usual nine.
    check(subject, SMALL, step, error_growth=((64 + 9) / 9) ** 0.5)


def test_values_beyond_the_range_of_float16(subject):
    step = make_step(SMALL, [(70, -1, 0), (3, -1, 1)], subject.dtype)
    values = sum(SMALL.widths[:3])
    step.qkvz[:, :values] = (step.qkvz[:, :values].float() * 4e4).clamp(-65504, 65504)
    step.rule.convolution.mul_(3)
    assert expect(SMALL, step)[2][:2].abs().amax((1, 2, 3)).min() > 65504
    check(subject, SMALL, step)


def test_values_so_small_that_the_norms_epsilon_counts(subject):
    step = make_step(SMALL, [(70, -1, 0), (3, -1, 1)], subject.dtype)
    step.rule.convolution[sum(SMALL.widths[:2]) :] /= 50
    check(subject, SMALL, step)
