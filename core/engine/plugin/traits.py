"""The traits that the core defines. A plugin may add its own, under a prefix of its own."""

__all__ = [
    "BFLOAT16",
    "CPU_READABLE",
    "GRAPH_SAFE",
    "PARALLEL",
    "PIPELINE_SAFE",
    "PLACES_WEIGHTS",
    "PREFIX_SAFE",
    "RELOCATABLE",
    "REPLAY_SAFE",
    "REPLICA_SAFE",
    "REWINDABLE",
    "SPLITTABLE",
    "TUNED",
]

GRAPH_SAFE = "engine.graph_safe"
"""Can be captured in a CUDA graph: fixed addresses, no waiting for the device, no Python at run time."""

REPLAY_SAFE = "engine.replay_safe"
"""The same on a CPU, and computes only through torch's operations and the toolkit's kernels."""

PREFIX_SAFE = "engine.prefix_safe"
"""The KV cache depends on nothing but the tokens and the request's salt, so prefixes can be shared."""

REWINDABLE = "engine.rewindable"
"""A model's caches can drop their last tokens, because computing a position again replaces what it held."""

BFLOAT16 = "engine.bfloat16"
"""The device computes in bfloat16."""

PLACES_WEIGHTS = "engine.places_weights"
"""A feature decides where weights live. No two components may have this trait."""

RELOCATABLE = "engine.relocatable"
"""A format's weights work wherever their tensors are put, and `lookup` also with `Target.on_host`."""

CPU_READABLE = "engine.cpu_readable"
"""A format's weights, as loaded for any device, also work with `Weight.for_cpu`: the Numba kernels multiply
the same bytes without unpacking them, in a way that can be recorded."""

SPLITTABLE = "engine.splittable"
"""A format's specs load any shard that is cut at multiples of their `granularity`. A model declares its
dimensions. A feature works on the shards that a site's segments name, and on partial sums."""

PIPELINE_SAFE = "engine.pipeline_safe"
"""A feature works in a worker that has only some of the layers, and may lack the embedding and the head."""

REPLICA_SAFE = "engine.replica_safe"
"""A feature has a request handler for each replica, if any, and each takes the first one's tickets."""

PARALLEL = frozenset({SPLITTABLE, PIPELINE_SAFE, REPLICA_SAFE})
"""Not a trait, but the three that a feature needs to run in any layout."""

TUNED = frozenset({CPU_READABLE, GRAPH_SAFE, RELOCATABLE, REPLAY_SAFE, SPLITTABLE})
"""Likewise, the five of a format with kernels of its own. Neither set grows when a trait is added."""
