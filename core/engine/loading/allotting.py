"""Fits every rank into its memory, and shares a host's memory among the ranks on it."""

from collections.abc import Sequence
from dataclasses import replace

from engine.errors import InsufficientMemoryError
from engine.loading.blueprint import Blueprint
from engine.loading.fitting import HOST_OVERHEAD
from engine.loading.ranks import agree
from engine.plugin import format_bytes


def fit_all(sketches: Sequence[Blueprint]) -> list[Blueprint]:
    fitted, size = _fit_each(sketches), sketches[0].settings.core.ranks_per_host
    hosts = [fitted[first : first + size] for first in range(0, len(fitted), size)]
    try:
        return [each for ranks in hosts for each in _share_host(ranks)]
    except InsufficientMemoryError:
        if not any(each.fitter.leaner for each in sketches):
            raise
    # Smaller stand-ins push fewer weights onto the host.
    return fit_all([replace(each, fitter=each.fitter.leaner or each.fitter) for each in sketches])


def _fit_each(sketches: Sequence[Blueprint]) -> list[Blueprint]:
    fitted: list[Blueprint] = []
    failures: list[tuple[Blueprint, InsufficientMemoryError]] = []
    for sketch in sketches:
        try:
            plan, placement, fitter = sketch.fitter.fit()
            fitted.append(replace(sketch, plan=plan, placement=placement, fitter=fitter))
        except InsufficientMemoryError as error:
            if len(sketches) == 1:
                raise
            failures.append((sketch, error))
    if failures:
        raise InsufficientMemoryError(_explain(failures))

    agreed = []
    for each in fitted:
        team = [other.plan for other in fitted if other.plan.rank.replica == each.plan.rank.replica]
        agreed.append(replace(each, plan=agree(each.plan, team)))
    return agreed


def measure_stages(sketches: Sequence[Blueprint]) -> list[int]:
    """What the tightest rank of each stage has for weights and cache."""
    stages = sorted({sketch.plan.rank.stage for sketch in sketches})
    return [
        min(each.fitter.measure_room() for each in sketches if each.plan.rank.stage == stage)
        for stage in stages
    ]


def _explain(failures: Sequence[tuple[Blueprint, InsufficientMemoryError]]) -> str:
    """What would do for a stage's fullest rank does for its others, but each stage has needs of its own."""
    fullest_last = sorted(failures, key=lambda pair: pair[0].plan.weight_bytes - pair[0].seat.memory_bytes)
    by_stage = {
        sketch.plan.rank.stage: f"On {sketch.plan.rank_name}: {error}" for sketch, error in fullest_last
    }
    lines, plan = [by_stage[stage] for stage in sorted(by_stage)], failures[0][0].plan
    if len(lines) > 1:
        lines.append("A setting holds for all ranks, so take the largest offload or the shortest context.")
    if len(by_stage) < plan.parallelism.pipeline:
        lines.append("Other stages have room, and pipeline_layers can move layers to them.")
    return "\n".join(lines)


def _share_host(ranks: Sequence[Blueprint]) -> list[Blueprint]:
    """Each has planned as if it had the whole host. It keeps what it needs, and a share of the rest."""
    if len(ranks) == 1:
        return list(ranks)
    needs = [int(each.plan.offloaded_bytes * HOST_OVERHEAD) + 1 for each in ranks]
    available = ranks[0].seat.host_bytes
    if sum(needs) > available:
        kept = format_bytes(sum(each.plan.offloaded_bytes for each in ranks))
        raise InsufficientMemoryError(
            f"{len(ranks)} ranks of {ranks[0].plan.model} would keep {kept} of weights on one host, and take "
            f"a tenth more while loading, but {format_bytes(available)} is available there. To run, offload "
            "less, as a lower max_model_len allows, or free host memory."
        )
    spare = (available - sum(needs)) // len(ranks)
    return [_with_host_bytes(each, need + spare) for each, need in zip(ranks, needs, strict=True)]


def _with_host_bytes(blueprint: Blueprint, nbytes: int) -> Blueprint:
    hardware = replace(blueprint.fitter.hardware, seat=replace(blueprint.seat, host_bytes=nbytes))
    return replace(blueprint, fitter=replace(blueprint.fitter, hardware=hardware))
