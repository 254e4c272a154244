"""RoPE's parameters, which a file keeps partly in its metadata and partly in tensors."""

from engine.plugin import CheckpointError
from engine_gguf.contents import Config, Contents
from engine_gguf.views import whole_view

DEFAULT_THETA = 10000.0
_STOPPING = 1e20
_FREQUENCIES, _SHORT, _LONG = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
ROPE_TENSORS = _FREQUENCIES, _SHORT, _LONG


def read_rope(contents: Contents) -> Config:
    sizes = contents.sizes
    rope = {"rope_theta": sizes.rope__freq_base or DEFAULT_THETA, **_read_scaling(contents)}
    if sizes.num_turned != sizes.head_size:
        rope["partial_rotary_factor"] = sizes.num_turned / max(sizes.head_size, 1)
    return rope


def read_proportional_rope(contents: Contents) -> Config:
    """A file stops the pairs that should not turn, by dividing their frequencies by 1e30."""
    divisors = _read_divisors(contents, _FREQUENCIES)
    num_turning, stretch = divisors.count(1), contents.sizes.rope_stretch
    if not (num_turning and all(each > _STOPPING for each in divisors[num_turning:])):
        raise CheckpointError(
            f"Tensor {_FREQUENCIES} of {contents.name} is not that of a proportional RoPE. Convert it again."
        )
    return {
        "rope_type": "proportional",
        "rope_theta": contents.sizes.rope__freq_base or DEFAULT_THETA,
        "partial_rotary_factor": num_turning / len(divisors),
        **({"factor": stretch} if stretch != 1 else {}),
    }


def _read_scaling(contents: Contents) -> Config:
    sizes, kind = contents.sizes, contents.sizes.rope__scaling__type
    factor = sizes.rope_stretch
    original = sizes.rope__scaling__original_context_length or sizes.context_length
    amplitude = sizes.rope__scaling__attn_factor or 1.0
    if contents.has(_FREQUENCIES):
        # Of Llama 3.1's scaling only the result is stored, which is a LongRoPE that never switches.
        short, long, original = _FREQUENCIES, _FREQUENCIES, sizes.context_length
    elif contents.has(_SHORT, _LONG) or kind == "longrope" or (amplitude != 1 and kind != "yarn"):
        short, long = _SHORT, _LONG
    elif kind == "yarn":
        # The converter has one entry for two. A factor lowers YaRN's amplitude, and an amplitude is above 1.
        either = sizes.rope__scaling__yarn_attn_factor or 1.0
        optional = {
            "attn_factor": amplitude * min(either, 1),
            "attention_factor": either if either > 1 else None,
            "beta_fast": sizes.rope__scaling__yarn_beta_fast,
            "beta_slow": sizes.rope__scaling__yarn_beta_slow,
            "truncate": sizes.rope__scaling__yarn_truncate,
        }
        given = {name: value for name, value in optional.items() if value is not None}
        return {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original, **given}
    else:
        return {"rope_type": "default"} if factor == 1 else {"rope_type": "linear", "factor": factor}
    return {
        "rope_type": "longrope",
        "short_factor": [factor * each for each in _read_divisors(contents, short)],
        "long_factor": [factor * each for each in _read_divisors(contents, long)],
        "factor": sizes.context_length / original,
        "attention_factor": amplitude,
        "original_max_position_embeddings": original,
    }


def _read_divisors(contents: Contents, name: str) -> list[float]:
    tensor, count = contents.require(name), contents.sizes.num_turned // 2
    if (tensor.shape, tensor.type_name) != ((count,), "F32") or contents.sizes.rope__scaling__type == "yarn":
        raise CheckpointError(
            f"Tensor {name} of {contents.name} should be {count} values of F32, in a model without YaRN. "
            "Convert the model again."
        )
    return whole_view(tensor).read(()).tolist()
