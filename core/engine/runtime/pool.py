"""The tensors behind one rank's caches."""

from functools import partial

import torch
from torch import Tensor

from engine.kernels import PagedCache, StateCache
from engine.loading.blueprint import Blueprint
from engine.runtime.staging import Inputs


class Pool:
    """The memory is left unwritten, so a CPU's pages cost nothing until they are used."""

    def __init__(self, blueprint: Blueprint, num_blocks: int, num_states: int) -> None:
        plan, paging = blueprint.plan, blueprint.share.paging
        empty = partial(torch.empty, device=blueprint.target.device)
        num_pages, block_size = num_blocks * plan.pages_per_block, plan.block_size
        make_lane = partial(empty, dtype=getattr(torch, plan.kv_dtype))
        lanes = [[make_lane(num_pages, width * block_size) for _ in "kv"] for width in paging.lanes]
        self._places = paging.places
        self.pages: dict[int, list[Tensor]] = {
            index: [
                each.narrow(1, place.offset * block_size, place.shape.width * block_size).unflatten(
                    1, (place.shape.num_kv_heads, block_size, place.shape.head_size)
                )
                for each in lanes[place.lane]
            ]
            for index, place in paging.places.items()
        }
        self.states = {
            index: tuple(empty(num_states, *shape, dtype=torch.float32) for shape in shapes)
            for index, shapes in blueprint.share.states.items()
        }

    def bind(self, inputs: Inputs) -> tuple[dict[int, PagedCache], dict[int, StateCache]]:
        starts = inputs.table_starts.unbind()
        caches = {
            index: PagedCache(keys, values, inputs.pages, starts[self._places[index].table])
            for index, (keys, values) in self.pages.items()
        }
        return caches, {index: StateCache(tensors, inputs.runs) for index, tensors in self.states.items()}
