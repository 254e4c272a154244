"""A worker's start-up: load the weights, measure, allocate the KV pool, capture graphs."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from engine.loading.memory import size_kv_cache
from engine.loading.planner import Blueprint
from engine.plugin import Plan, StepHandler
from engine.plugin.plan import format_bytes
from engine.runtime.graphs import graph_shapes
from engine.runtime.runner import Runner
from engine.runtime.torch_state import isolated
from engine.runtime.warm_up import reserve_step_memory, warm_up

logger = logging.getLogger(__name__)
# For cuBLAS's workspaces, and for fragments that other orders of steps leave in the allocator.
_MARGIN_BYTES = 256 * 2**20
# The driver's memory for the kernels in one graph, for each site of the model.
_GRAPH_BYTES_PER_SITE = 24 * 2**10


def start_runner(blueprint: Blueprint, cleanup: ExitStack) -> tuple[Runner, Plan]:
    """A runner that is ready for requests, and the plan with measured memory in place of estimates.

    Whatever must be closed goes onto `cleanup`, even if the start fails.
    """
    with isolated(blueprint.target):
        if blueprint.target.device.type == "cuda":
            return _start_on_gpu(blueprint, cleanup)
        runner = _load(blueprint, cleanup)
        warm_up(runner, blueprint.plan)
        runner.allocate_pool(blueprint.plan.num_blocks)
        if shapes := graph_shapes(blueprint.plan):
            runner.capture_graphs(shapes)
        return runner, blueprint.plan


def _load(blueprint: Blueprint, cleanup: ExitStack) -> Runner:
    # Formats and libraries create tensors of their own while loading, and expect the usual default.
    with torch.device("cpu"):
        runner = Runner(blueprint, _start_handlers(blueprint, cleanup))
    runner.allocate_pool(1)
    return runner


def _start_handlers(blueprint: Blueprint, cleanup: ExitStack) -> list[StepHandler[Any]]:
    plan = blueprint.plan
    with blueprint.host.hooks() as hooks:
        handlers = hooks.engine_handle_steps(
            outline=blueprint.outline, plan=plan, settings=blueprint.settings
        )
    for handler in handlers:
        cleanup.callback(handler.close)
    return [handler for handler in handlers if handler.feature in plan.features]


def _start_on_gpu(blueprint: Blueprint, cleanup: ExitStack) -> tuple[Runner, Plan]:
    plan, options = blueprint.plan, blueprint.settings.core
    torch.cuda.empty_cache()
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    # Other programs may hold memory that the front, which sees only the card's size, counted on.
    if size_kv_cache(plan, options, total_bytes, free_bytes).num_blocks < 0.9 * plan.num_blocks:
        held = format_bytes(total_bytes - free_bytes)
        logger.warning(
            "%s of %s is already in use, so the KV cache is smaller than planned.", held, plan.device
        )

    reserved_before = torch.cuda.memory_reserved()
    runner = _load(blueprint, cleanup)
    torch.cuda.empty_cache()
    reserved_loaded = torch.cuda.memory_reserved()
    warm_up(runner, plan)
    # The allocator keeps what the warm-up needed, so this is its peak, fragments included.
    taken_bytes = torch.cuda.memory_reserved() - reserved_before
    free_bytes = torch.cuda.mem_get_info()[0] + taken_bytes

    shapes = graph_shapes(plan)
    if shapes:
        step_bytes = torch.cuda.memory_reserved() - reserved_loaded
        taken_bytes += step_bytes * shapes[-1].num_tokens // plan.max_num_batched_tokens
        taken_bytes += (
            len(shapes) * len(runner.variants) * len(blueprint.skeleton.sites) * _GRAPH_BYTES_PER_SITE
        )
    measured = replace(plan, activation_bytes=taken_bytes + _MARGIN_BYTES - plan.fixed_bytes)
    plan = size_kv_cache(measured, options, total_bytes, free_bytes)

    torch.cuda.empty_cache()
    runner.allocate_pool(plan.num_blocks)
    if shapes:
        runner.capture_graphs(shapes)
        torch.cuda.empty_cache()
    reserve_step_memory(runner, plan)
    return runner, plan
