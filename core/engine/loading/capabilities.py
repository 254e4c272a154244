"""The devices, dtypes, format and features that the core itself declares."""

from dataclasses import replace

from engine.plugin import Component, Feature, Format, Requirement, traits

_NEUTRAL = frozenset({traits.GRAPH_SAFE, traits.REPLAY_SAFE, traits.PREFIX_SAFE})

CPU = Component(kind="device", name="cpu", traits=frozenset({traits.BFLOAT16, traits.REPLAY_SAFE}))
CUDA = Component(kind="device", name="cuda", traits=frozenset({traits.BFLOAT16, traits.GRAPH_SAFE}))
# Before compute capability 8.0 there is no bfloat16, and Triton does not use the tensor cores.
OLD_CUDA = Component(kind="device", name="cuda<8.0")

DTYPES = {
    "bfloat16": Component(
        kind="dtype",
        name="bfloat16",
        requires=(Requirement(traits.BFLOAT16, ("device",), "it has no bfloat16 arithmetic"),),
        way_out="set dtype='float16'",
    ),
    "float16": Component(kind="dtype", name="float16"),
    "float32": Component(kind="dtype", name="float32"),
}

DENSE = Format(
    name="dense",
    traits=frozenset({traits.GRAPH_SAFE, traits.RELOCATABLE, traits.REPLAY_SAFE, traits.SPLITTABLE}),
)
EXPERTS = Component(
    kind="layer",
    name="experts",
    requires=(Requirement(traits.RELOCATABLE, ("format",), "a layer's experts are copied into one stack"),),
)

CUDA_GRAPHS = Feature(
    name="cuda_graphs",
    traits=_NEUTRAL,
    requires=(
        Requirement(
            traits.GRAPH_SAFE,
            ("device", "model", "format", "feature"),
            "a graph replays Triton and CUDA kernels and runs no Python",
        ),
    ),
    wanted=lambda settings: not settings.core.enforce_eager,
    optional=True,
)
CPU_REPLAY = replace(
    CUDA_GRAPHS,
    name="cpu_replay",
    requires=(
        Requirement(
            traits.REPLAY_SAFE,
            ("device", "model", "format", "feature"),
            "a recording repeats only torch's operations and the Numba kernels",
        ),
    ),
)
PREFIX_CACHING = Feature(
    name="prefix_caching",
    traits=_NEUTRAL,
    requires=(
        Requirement(
            traits.PREFIX_SAFE, ("model", "feature"), "equal prompts must give equal keys and values"
        ),
    ),
    wanted=lambda settings: settings.core.enable_prefix_caching,
    optional=True,
)

CORE_COMPONENTS = (
    CPU,
    CUDA,
    OLD_CUDA,
    *DTYPES.values(),
    DENSE,
    EXPERTS,
    CUDA_GRAPHS,
    CPU_REPLAY,
    PREFIX_CACHING,
)
