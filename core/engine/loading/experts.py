"""Stacks the experts of a grouped site, whatever their formats, and applies the stacks."""

from collections.abc import Mapping, Sequence
from dataclasses import fields

import torch
from torch import Tensor

from engine.plugin import Apply, Batch, ExpertStack, Site, Weight


def stack_experts(experts: Sequence[Mapping[int, Weight]]) -> tuple[ExpertStack, ...]:
    """Each expert's weights come by their offsets. Usually all are alike, and give one stack."""
    # Metadata need not be hashable.
    kinds: list[tuple[int, object]] = []
    members: list[dict[int, Weight]] = []
    for expert, parts in enumerate(experts):
        for offset, weight in parts.items():
            if (kind := (offset, _describe(weight))) not in kinds:
                kinds.append(kind)
                members.append({})
            members[kinds.index(kind)][expert] = weight
    return tuple(
        _stack(weights, len(experts), offset) for (offset, _), weights in zip(kinds, members, strict=True)
    )


def apply_stacks(site: Site) -> Apply:
    stacks = [weight for weight in site.weights if isinstance(weight, ExpertStack)]
    width = max(segment.offset + len(segment.shard.rows) for segment in site.segments)

    def apply(x: Tensor, batch: Batch) -> Tensor:
        assert batch.routing, "a grouped site is given the routing"
        if len(stacks) == 1:
            return stacks[0].apply_grouped(x, batch.routing)
        out = x.new_zeros(batch.routing.experts.numel(), width)
        for stack in stacks:
            part = stack.apply_grouped(x, batch.routing)
            out.narrow(1, stack.offset, part.shape[1]).add_(part)
        return out

    return apply


def _describe(weight: Weight) -> object:
    """All but its values."""
    metadata = [getattr(weight, field.name) for field in fields(weight) if field.name != "tensors"]
    return type(weight), metadata, {name: (part.shape, part.dtype) for name, part in weight.tensors.items()}


def _stack(weights: Mapping[int, Weight], num_experts: int, offset: int) -> ExpertStack:
    first = next(iter(weights.values()))
    target = first.target
    tensors = {
        name: target.kernels.store_weight(*(weight.tensors[name][None] for weight in weights.values()))
        for name in first.tensors
    }
    slots = None
    if len(weights) < num_experts:
        slot_of = {expert: slot for slot, expert in enumerate(weights)}
        table = [slot_of.get(expert, -1) for expert in range(num_experts)]
        slots = torch.tensor(table, dtype=torch.int32, device=target.device)
    like = first.with_tensors({name: tensor.to("meta") for name, tensor in first.tensors.items()})
    return ExpertStack(tensors, target, like, slots, offset)
