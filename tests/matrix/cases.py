"""Engines that between them show every cell of the matrix, made from the installed plugins' declarations."""

import itertools
from dataclasses import dataclass
from functools import cached_property

from engine.loading.core_plugin import create_host
from engine.plugin import Component
from engine.plugin.capabilities import negotiate
from engine.plugin.matrix import build_matrix

# The options that switch each feature off, and on. A feature that is not here fails these tests.
SWITCHES = {
    "cpu_replay": ({"enforce_eager": True}, {"enforce_eager": False}),
    "cuda_graphs": ({"enforce_eager": True}, {"enforce_eager": False}),
    "prefix_caching": ({"enable_prefix_caching": False}, {"enable_prefix_caching": True}),
    "lora": ({}, {"enable_lora": True}),
    "offload": ({}, {"cpu_offload_gb": 1000}),
    "on_demand": ({}, {"keep_on_host": "*"}),
    "tensor_parallel": ({}, {"tensor_parallel_size": 2}),
    "pipeline_parallel": ({}, {"pipeline_parallel_size": 2}),
    "data_parallel": ({}, {"data_parallel_size": 2}),
}
GRAPHS = ("cpu_replay", "cuda_graphs")
PARALLEL = ("tensor_parallel", "pipeline_parallel", "data_parallel")
WITH_EXPERTS = ("mixtral", "qwen3_moe")


def declared(*plugins):
    host = create_host(plugins)
    return {part.name: part for part in (*host.components, *host.architectures)}


PARTS = declared()
CELLS = {frozenset((cell.first, cell.second)): cell for cell in build_matrix(list(PARTS.values()))}


@dataclass(frozen=True)
class Case:
    device: Component
    dtype: Component
    model: Component
    format: Component
    features: tuple[Component, ...]

    def __str__(self):
        return "-".join(
            part.name for part in (self.device, self.dtype, self.model, self.format, *self.features)
        )

    @property
    def parts(self):
        layers = [PARTS["experts"]] if self.model.name in WITH_EXPERTS else []
        return [self.device, self.dtype, self.model, self.format, *layers, *self.features]

    @property
    def num_ranks(self):
        return 2 ** sum(part.name in PARALLEL for part in self.features)

    @property
    def options(self):
        # All ranks share the first card.
        device = "cpu" if self.device.name == "cpu" else "cuda:" + ",".join("0" * self.num_ranks)
        options = {"device": device, "dtype": self.dtype.name}
        for side in [off for off, _ in SWITCHES.values()] + [
            SWITCHES[each.name][1] for each in self.features
        ]:
            options |= side
        return options

    @cached_property
    def agreement(self):
        return negotiate(self.parts)

    @cached_property
    def shown(self):
        """A pair works only if both stay on, and falls back only if nothing else would have made it."""
        active, conflicts = self.agreement.active, self.agreement.fallbacks.values()
        lone = [
            each
            for each in conflicts
            if len(negotiate([part for part in self.parts if part is not each.lacking]).fallbacks)
            < len(conflicts)
        ]
        pairs = [*itertools.combinations(active, 2), *(each.parties for each in lone)]
        return {frozenset(pair) for pair in pairs} & CELLS.keys()


def of_kind(kind):
    return [part for part in PARTS.values() if part.kind == kind]


def subsets(parts):
    return [chosen for size in range(len(parts) + 1) for chosen in itertools.combinations(parts, size)]


def full_product(device):
    """Format by LoRA by offload, on a dense model and on one with experts. A GPU also does without graphs."""
    graphs = [(PARTS["cpu_replay"],)] if device.name == "cpu" else subsets([PARTS["cuda_graphs"]])
    return [
        Case(device, PARTS["float32"], PARTS[model], format_, (*chosen, *graph, PARTS["prefix_caching"]))
        for model, format_, chosen, graph in itertools.product(
            ("llama", "mixtral"), of_kind("format"), subsets([PARTS["lora"], PARTS["offload"]]), graphs
        )
    ]


def named(*names):
    return tuple(PARTS[name] for name in names)


def parallel_cases(device):
    """Every format in two parts and in two stages; and all at once, on the two that are hardest to cut."""
    usual = named("cpu_replay" if device.name == "cpu" else "cuda_graphs", "prefix_caching")
    everything = named("tensor_parallel", "pipeline_parallel", "lora", "offload")
    # On a CPU the families take turns, which shows their cells at no further cost.
    models = itertools.cycle(of_kind("model") if device.name == "cpu" else named("llama"))
    sides = [(next(models), format_, named(way)) for format_ in of_kind("format") for way in PARALLEL[:2]]
    sides += [(*named("mixtral", "awq"), everything), (*named("llama", "gptq"), everything)]
    return [Case(device, PARTS["float32"], model, format_, (*on, *usual)) for model, format_, on in sides]


def lone_choices():
    """One switch serves both kinds of graph, so a case may ask for either."""
    features = [part for part in of_kind("feature") if part.name not in PARALLEL]
    return [each for each in subsets(features) if sum(part.name in GRAPHS for part in each) < 2]


def parallel_choices():
    """Far fewer than there are, since all would take minutes to weigh."""
    ways = [*((way,) for way in PARALLEL), *itertools.combinations(PARALLEL, 2)]
    others = [("on_demand",), *((graphs, "prefix_caching", "lora", "offload") for graphs in GRAPHS)]
    return [named(*way, *other) for way, other in itertools.product(ways, others)]


def cover(device, cases, choices, is_wanted):
    """These cases, and a few more until each wanted cell that they can show is shown."""
    # The first of equally useful cases is taken, and float32 has the sharpest comparison.
    dtypes = sorted(of_kind("dtype"), key=lambda dtype: dtype.name != "float32")
    sides = itertools.product(dtypes, of_kind("model"), of_kind("format"), choices)
    missing = {pair for pair in CELLS if is_wanted(pair)}.difference(*(case.shown for case in cases))
    candidates = [case for side in sides if not (case := Case(device, *side)).agreement.refusals]
    while candidates := [case for case in candidates if case.shown & missing]:
        cases = [*cases, max(candidates, key=lambda case: len(case.shown & missing))]
        missing -= cases[-1].shown
    return cases


def cases_for(device_name):
    device = PARTS[device_name]
    # What a CPU can show, it does.
    is_wanted = bool if device_name == "cpu" else {device, PARTS["cuda_graphs"]}.intersection
    is_usual = device_name in ("cpu", "cuda")
    cases = cover(device, full_product(device) if is_usual else [], lone_choices(), is_wanted)
    return cover(device, cases + (parallel_cases(device) if is_usual else []), parallel_choices(), is_wanted)
