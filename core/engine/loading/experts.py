"""Stacks the experts of a grouped site, whatever their formats, as they are loaded."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TypeAlias

import torch
from torch import Tensor

from engine.plugin import ExpertStack, Target, Weight

Allocate: TypeAlias = Callable[[Mapping[str, Tensor]], dict[str, Tensor]]


@dataclass
class _Draft:
    kind: object
    like: Weight
    offset: int
    tensors: dict[str, Tensor]
    capacity: int
    header: object
    experts: list[int] = field(default_factory=list)

    def add(self, expert: int, weight: Weight) -> None:
        for name, tensor in weight.tensors.items():
            self.tensors[name][len(self.experts)].copy_(tensor)
        self.experts.append(expert)

    def finish(self, num_experts: int, may_move: bool) -> ExpertStack:
        target, slots = self.like.target, None
        if len(self.experts) < num_experts:
            slot_of = {expert: slot for slot, expert in enumerate(self.experts)}
            table = [slot_of.get(expert, -1) for expert in range(num_experts)]
            slots = torch.tensor(table, dtype=torch.int32, device=target.device)
        tensors = {name: tensor[: len(self.experts)] for name, tensor in self.tensors.items()}
        if len(self.experts) < self.capacity and may_move:
            tensors = {name: tensor.clone() for name, tensor in tensors.items()}
        return ExpertStack(tensors, target, self.like, slots, self.offset)


def stack_experts(
    experts: Iterable[Mapping[int, Weight]], headers: Sequence[object], allocate: Allocate | None = None
) -> tuple[ExpertStack, ...]:
    """Each expert's weights come by their offsets. Usually all are alike, and give one stack.

    So that only one expert is ever held twice, a stack starts with room for all whose `headers` are equal.
    """
    drafts: list[_Draft] = []
    for expert, parts in enumerate(experts):
        for offset, weight in parts.items():
            kind = offset, _describe(weight)
            draft = next(
                (each for each in drafts if each.kind == kind and len(each.experts) < each.capacity), None
            )
            if draft is None:
                like = weight.with_tensors({name: part.to("meta") for name, part in weight.tensors.items()})
                header = offset, headers[expert]
                capacity = headers[expert:].count(headers[expert])
                if any(each.header == header for each in drafts):
                    # The headers were no guide, so the room only doubles.
                    capacity = min(capacity, sum(each.capacity for each in drafts if each.kind == kind) or 1)
                shapes = {name: part.expand(capacity, *part.shape) for name, part in like.tensors.items()}
                tensors = allocate(shapes) if allocate else _allocate_on_device(shapes, weight.target)
                drafts.append(draft := _Draft(kind, like, offset, tensors, capacity, header))
            draft.add(expert, weight)
    return tuple(draft.finish(len(headers), may_move=not allocate) for draft in drafts)


def _describe(weight: Weight) -> object:
    """All but its values. Metadata need not be hashable."""
    metadata = [getattr(weight, each.name) for each in fields(weight) if each.name != "tensors"]
    return type(weight), metadata, {name: (part.shape, part.dtype) for name, part in weight.tensors.items()}


def _allocate_on_device(like: Mapping[str, Tensor], target: Target) -> dict[str, Tensor]:
    return {name: target.allocate(tensor.shape, tensor.dtype) for name, tensor in like.items()}
