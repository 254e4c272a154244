"""The devices, dtypes, format and features that the core itself declares."""

from dataclasses import replace

from engine.plugin import Component, Feature, Format, Requirement, traits

_NEUTRAL = frozenset({traits.GRAPH_SAFE, traits.REPLAY_SAFE, traits.PREFIX_SAFE, *traits.PARALLEL})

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

DENSE = Format(name="dense", traits=traits.TUNED)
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

TENSOR_PARALLEL = Feature(
    name="tensor_parallel",
    traits=_NEUTRAL,
    requires=(
        Requirement(traits.SPLITTABLE, ("model", "format", "feature"), "each rank has a part of each layer"),
    ),
    wanted=lambda settings: settings.core.tensor_parallel_size > 1,
    way_out="use pipeline_parallel_size in place of tensor_parallel_size",
)
PIPELINE_PARALLEL = Feature(
    name="pipeline_parallel",
    traits=_NEUTRAL,
    requires=(Requirement(traits.PIPELINE_SAFE, ("feature",), "each rank has only some of the layers"),),
    wanted=lambda settings: settings.core.pipeline_parallel_size > 1,
    way_out="set pipeline_parallel_size=1",
)
DATA_PARALLEL = Feature(
    name="data_parallel",
    traits=_NEUTRAL,
    requires=(Requirement(traits.REPLICA_SAFE, ("feature",), "a request may go to any replica"),),
    wanted=lambda settings: settings.core.data_parallel_size > 1,
    way_out="set data_parallel_size=1",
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
    TENSOR_PARALLEL,
    PIPELINE_PARALLEL,
    DATA_PARALLEL,
)
