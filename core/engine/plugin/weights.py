"""What a weight format implements: a `WeightSpec` made from headers, and the `Weight` that it loads."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal, Self, TypeAlias

from engine.kernels import Kernels, Routing, load_kernels

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from engine.kernels.gpu import TileDecoder
    from engine.plugin.capabilities import Format

ModuleKind: TypeAlias = Literal["linear", "embedding", "head", "router"]


@dataclass(frozen=True)
class Target:
    """Where and in what precision the model computes. Never infer this from where a weight lies."""

    device: torch.device
    dtype: torch.dtype
    """Of dense weights and of the KV cache."""
    compute_dtype: torch.dtype
    """Of activations: float32 on a CPU, `dtype` on a GPU."""
    kernel_set: str

    @cached_property
    def kernels(self) -> Kernels:
        return load_kernels(self.kernel_set)

    @cached_property
    def exact(self) -> bool:
        """Whether activations must never be rounded."""
        return self.dtype.itemsize == 4

    def on_host(self) -> Target:
        """The same precision in plain torch, on the CPU."""
        import torch

        return replace(self, device=torch.device("cpu"), kernel_set="torch")

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Zeros, in the kind of memory that the kernels read weights from best."""
        import torch

        return self.kernels.store_weight(torch.zeros((), dtype=dtype, device=self.device).expand(shape))


@dataclass(frozen=True)
class Shard:
    """A rectangle of a weight: rows are output features (or tokens), columns input features."""

    rows: range
    columns: range


@dataclass(frozen=True)
class Module:
    """A matrix that the model needs, by its Hugging Face name, such as `model.layers.0.mlp.up_proj`."""

    name: str
    kind: ModuleKind
    rows: int
    columns: int
    expert: int | None = None
    """Each projection of each expert is a linear module of its own, however the checkpoint stores them."""
    has_bias: bool = False
    """If so, the core reads it and adds it."""

    @property
    def whole(self) -> Shard:
        return Shard(range(self.rows), range(self.columns))


@dataclass(frozen=True, eq=False)
class Weight(ABC):
    """Immutable named tensors. Subclasses are frozen dataclasses, with any metadata as further fields.

    Only `dequantize` is required; the rest works through it, slowly. Nothing may be cached or repacked
    later, so that the tensors can be moved without knowing the format.
    """

    tensors: Mapping[str, Tensor]
    target: Target

    @abstractmethod
    def dequantize(self) -> Tensor:
        """The `[rows, columns]` matrix in Hugging Face order, in the target's compute dtype."""

    def tile_decoder(self) -> TileDecoder | None:
        """Lets the Triton kernels read the weight packed. It is given the tensors in their order here."""
        return None

    def apply(self, x: Tensor) -> Tensor:
        """`x @ matrix.T`, as a new tensor."""
        if self.target.kernel_set == "triton" and (decoder := self.tile_decoder()):
            from engine.kernels.gpu import decoded_linear

            return decoded_linear(x, decoder, tuple(self.tensors.values()))
        return x @ self.dequantize().T

    def lookup(self, token_ids: Tensor) -> Tensor:
        """Rows of the matrix, as a new tensor. Wrappers read any weight this way, joined ones too."""
        return self.dequantize().index_select(0, token_ids)

    def apply_stack(self, stack: ExpertStack, x: Tensor, routing: Routing) -> Tensor:
        """`Kernels.grouped_linear` with a stack of weights like this one, whose own tensors hold no data."""
        if self.target.kernel_set == "triton" and (decoder := self.tile_decoder()):
            from engine.kernels.gpu import decoded_grouped_linear

            return decoded_grouped_linear(x, decoder, tuple(stack.tensors.values()), stack.slots, routing)
        return self.target.kernels.grouped_linear(
            x, stack.dequantize(), stack.slots, routing, self.target.exact
        )

    def join(self, others: Sequence[Weight]) -> Weight | None:
        """This weight with the others' rows below it, or None to have the parts applied one by one."""
        return None

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> Self:
        """The same weight, held in other memory. Each tensor must be contiguous, and aligned to 16 bytes."""
        return replace(self, tensors=tensors)

    def for_cpu(self) -> Self:
        """The same tensors, which must lie on the host, for the Numba kernels to multiply in float32."""
        import torch

        target = replace(self.target.on_host(), compute_dtype=torch.float32, kernel_set="numba")
        return replace(self, target=target)

    def copy_to_device(self) -> Self:
        """The same weight, in new memory on the target's device."""
        device = self.target.device
        return self.with_tensors(
            {name: tensor.to(device, copy=True) for name, tensor in self.tensors.items()}
        )


@dataclass(frozen=True, eq=False)
class ExpertStack(Weight):
    """The weights of experts that are alike in all but their values. Each tensor has a leading axis of slots.

    The core builds these for every format, so one expert can be moved without knowing its format.
    """

    like: Weight
    """Their class and metadata, with tensors on the meta device."""
    slots: Tensor | None
    """Each expert's slot, in int32, or -1 if another stack has it. None if experts and slots coincide."""
    offset: int
    """The first of its site's output features that it fills."""

    def dequantize(self) -> Tensor:
        """`[slots, rows, columns]`."""
        import torch

        by_slot = zip(*self.tensors.values(), strict=True)
        experts = (self.like.with_tensors(dict(zip(self.tensors, parts, strict=True))) for parts in by_slot)
        return torch.stack([expert.dequantize() for expert in experts])

    def for_cpu(self) -> Self:
        like = self.like.for_cpu()
        return replace(
            self, target=like.target, like=like, slots=None if self.slots is None else self.slots.cpu()
        )

    def apply_grouped(self, x: Tensor, routing: Routing) -> Tensor:
        return self.like.apply_stack(self, x, routing)


class WeightSpec(ABC):
    """A format's claim on one module, made without reading its weights."""

    format: Format
    """One that the plugin declares. A variant that supports less uses a copy with fewer traits."""
    granularity: tuple[int, int] = (1, 1)
    """If the format is splittable, a shard may start at any multiple of these rows and columns."""

    @abstractmethod
    def nbytes(self, shard: Shard, target: Target) -> int:
        """Exactly the bytes in the tensors that `load` returns."""

    @abstractmethod
    def load(self, shard: Shard, target: Target) -> Weight:
        """Read and repack a shard onto the target's device. Only a splittable format gets a part."""
