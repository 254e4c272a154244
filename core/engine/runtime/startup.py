"""A worker's start-up: load the weights, measure, allocate the KV pool, capture graphs."""

import logging
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import torch

from engine.loading.activations import bytes_after_warm_up
from engine.loading.blueprint import Blueprint
from engine.loading.capabilities import CPU_REPLAY, CUDA_GRAPHS
from engine.loading.ranks import agree
from engine.plugin import Plan, Setback, StepHandler, format_bytes
from engine.runtime.graphs import graph_shapes
from engine.runtime.pool import Pool
from engine.runtime.runner import Runner
from engine.runtime.team import Team
from engine.runtime.torch_state import isolated
from engine.runtime.warm_up import reserve_step_memory, warm_up

logger = logging.getLogger(__name__)


def start_runner(blueprint: Blueprint, cleanup: ExitStack, team: Team) -> tuple[Runner, Plan]:
    """A runner that is ready for requests, and the plan with measured memory in place of estimates.

    Whatever must be closed goes onto `cleanup`, even if the start fails.
    """
    with isolated(blueprint.target):
        if blueprint.target.device.type == "cuda":
            return _start_on_gpu(blueprint, cleanup, team)
        runner, plan = _load(blueprint, cleanup, team)
        warm_up(runner, plan)
        _finish(runner, blueprint, plan)
        return runner, plan


def _finish(runner: Runner, blueprint: Blueprint, plan: Plan) -> None:
    runner.pool = Pool(blueprint, plan.num_blocks, plan.num_states)
    if shapes := graph_shapes(plan):
        runner.capture_graphs(shapes)


def _load(blueprint: Blueprint, cleanup: ExitStack, team: Team) -> tuple[Runner, Plan]:
    blueprint = replace(blueprint, plan=_settle(blueprint.plan, team))
    plan, placement = blueprint.plan, blueprint.placement
    # Formats and libraries create tensors of their own while loading, and expect the usual default.
    with torch.device("cpu"):
        team.join()
        store = cleanup.enter_context(closing(placement.open_store())) if placement else None
        runner = Runner(blueprint, _start_handlers(blueprint, cleanup), store, team)
    if small := blueprint.draft_model:
        runner.draft_runner = _load(small, cleanup, Team())[0]
        warm_up(runner.draft_runner, small.plan)
        _finish(runner.draft_runner, small, small.plan)
    if store and plan.host_weights:
        plan = replace(plan, host_weights=store.revise(plan.host_weights))
    return runner, _settle(_do_without(store.setback, plan) if store and store.setback else plan, team)


def _settle(plan: Plan, team: Team) -> Plan:
    return agree(plan, team.exchange(plan))


def _do_without(setback: Setback, plan: Plan) -> Plan:
    graphs = [name for name in plan.features if name in (CUDA_GRAPHS.name, CPU_REPLAY.name)]
    return plan.without(dict.fromkeys([setback.name, *graphs], setback.reason))


def _start_handlers(blueprint: Blueprint, cleanup: ExitStack) -> list[StepHandler[Any]]:
    plan, speculation = blueprint.plan, blueprint.fitter.speculation
    speculation = speculation if speculation and speculation.feature in plan.features else None
    with blueprint.host.hooks() as hooks:
        handlers = hooks.engine_handle_steps(
            outline=blueprint.outline, plan=plan, settings=blueprint.settings, speculation=speculation
        )
    for handler in handlers:
        cleanup.callback(handler.close)
    return [handler for handler in handlers if handler.feature in plan.features]


def _start_on_gpu(blueprint: Blueprint, cleanup: ExitStack, team: Team) -> tuple[Runner, Plan]:
    hardware = blueprint.fitter.hardware
    if blueprint.target.kernel_set == "triton":
        from engine.kernels.gpu.launch import card_of

        # This fails if Triton cannot run here, which should not wait until the weights are loaded.
        card_of(blueprint.target.device)
    torch.cuda.empty_cache()
    # Other programs may hold memory that the front, which sees only the card's size, counted on.
    free_bytes = min(torch.cuda.mem_get_info()[0], hardware.most_free_bytes)
    plan, placement, fitter = blueprint.fitter.refit(blueprint.plan, free_bytes)
    if plan.device_bytes < 0.9 * blueprint.plan.device_bytes:
        held = format_bytes(hardware.memory_bytes - free_bytes)
        logger.warning("%s of %s is already in use, so less is left than was planned.", held, plan.device)

    reserved_before = torch.cuda.memory_reserved()
    runner, plan = _load(replace(blueprint, plan=plan, placement=placement, fitter=fitter), cleanup, team)
    torch.cuda.empty_cache()
    reserved_loaded = torch.cuda.memory_reserved()
    warm_up(runner, plan)
    # The allocator keeps what the warm-up needed, so this is its peak, fragments included.
    taken_bytes = torch.cuda.memory_reserved() - reserved_before
    free_bytes = min(torch.cuda.mem_get_info()[0] + taken_bytes, hardware.most_free_bytes)

    step_bytes = torch.cuda.memory_reserved() - reserved_loaded
    taken_bytes += bytes_after_warm_up(plan, blueprint.outline, step_bytes, len(runner.variants))
    plan = fitter.size(replace(plan, activation_bytes=taken_bytes - plan.fixed_bytes), free_bytes)
    plan = _settle(plan, team)

    torch.cuda.empty_cache()
    _finish(runner, blueprint, plan)
    torch.cuda.empty_cache()
    reserve_step_memory(runner, plan)
    return runner, plan
