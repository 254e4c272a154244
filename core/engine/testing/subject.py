"""A sample on one device and in one dtype, with what the checks need to take it apart."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from engine.api.llm import LLM
from engine.kernels import Routing, TokenLayout
from engine.loading.blueprint import Blueprint
from engine.loading.core_plugin import create_host
from engine.loading.planner import draw_up
from engine.plugin import Module, Shard, Target, Weight
from engine.testing.samples import Sample

_SMALL_ENGINE = {
    "skip_tokenizer_init": True,
    "max_logprobs": -1,
    "max_model_len": 128,
    "num_gpu_blocks_override": 32,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 64,
}
# Of a result's largest value. A CPU may round activations to 8 bits.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
_ROUNDED_TOLERANCE = 2.5e-2


class Place(NamedTuple):
    device: str
    kernels: str
    dtype: str


HOST = Place("cpu", "torch", "float32")


class Subject:
    def __init__(self, format_name: str, sample: Sample, place: Place) -> None:
        self.format_name, self.sample, self.place = format_name, sample, place
        self.options = {"model": sample.model, **_SMALL_ENGINE, **place._asdict(), **sample.options}
        self.blueprint = self.plan()
        self.target = self.blueprint.target
        self.specs = {
            module: spec
            for module, spec in self.blueprint.skeleton.specs.items()
            if spec.format.name == format_name
        }
        assert self.specs, f"The sample has no weight in the {format_name} format."

    def plan(self, *plugins: object, **options: Any) -> Blueprint:
        host = create_host([*self.sample.plugins, *plugins])
        return draw_up(host, self.options | options)

    def open(self, **options: Any) -> LLM:
        return LLM(**self.options | options, plugins=self.sample.plugins)

    def claims(self, trait: str) -> bool:
        return all(trait in spec.format.traits for spec in self.specs.values())

    @cached_property
    def varieties(self) -> list[list[Module]]:
        """The modules, sorted into those that are alike in kind, shape and size."""
        alike: dict[object, list[Module]] = {}
        for module, spec in self.specs.items():
            key = module.kind, module.rows, module.columns, type(spec), spec.nbytes(module.whole, self.target)
            alike.setdefault(key, []).append(module)
        return list(alike.values())

    def examples(self) -> Iterator[tuple[Module, Weight]]:
        """One of each variety."""
        return ((modules[0], self.load(modules[0])) for modules in self.varieties)

    def load(self, module: Module, shard: Shard | None = None) -> Weight:
        return self.specs[module].load(shard or module.whole, self.target)

    def matrix(self, module: Module, shard: Shard | None = None) -> Tensor:
        """The reference's, in float32."""
        reference = self._reference
        assert module in reference.skeleton.specs, f"The sample's reference has no module {module.name}."
        return reference.skeleton.specs[module].load(shard or module.whole, reference.target).dequantize()

    def inputs(self, num_tokens: int, columns: int, seed: int = 0) -> Tensor:
        noise = torch.randn(num_tokens, columns, generator=torch.Generator().manual_seed(seed))
        return noise.to(self.target.device, self.target.compute_dtype)

    def route(self, num_tokens: int, num_experts: int, top_k: int) -> Routing:
        # Routing asks of the layout only which rows are padding. The last one is, among several.
        sequences = torch.zeros(num_tokens, dtype=torch.int32, device=self.target.device)
        sequences[max(1, num_tokens - 1) :] = -1
        layout = cast(TokenLayout, SimpleNamespace(sequences=sequences))
        return self.target.kernels.route(self.inputs(num_tokens, num_experts), top_k, True, layout)

    def check(self, result: Tensor, expected: Tensor, what: str, target: Target | None = None) -> None:
        target = target or self.target
        found, wanted = (
            (result.shape, result.dtype, result.device),
            (expected.shape, target.compute_dtype, target.device),
        )
        assert found == wanted, f"{what} gives {found}, not {wanted}."
        may_round = target.device.type == "cpu" and not target.exact
        tolerance = _ROUNDED_TOLERANCE if may_round else TOLERANCES[target.dtype]
        error = (result.cpu().float() - expected).abs().max() / expected.abs().max()
        assert error <= tolerance, f"{what} is off by {error:.2g} of the largest value."

    def check_product(
        self, weight: Weight, matrix: Tensor, what: str, token_counts: Sequence[int] = (1, 19)
    ) -> None:
        self.check(weight.dequantize(), matrix, f"dequantize() of {what}")
        for num_tokens in token_counts:
            x = self.inputs(num_tokens, matrix.shape[1])
            self.check(
                weight.apply(x), x.cpu().float() @ matrix.T, f"apply() of {what} to {num_tokens} tokens"
            )

    def check_lookup(self, weight: Weight, matrix: Tensor, what: str) -> None:
        rows = torch.tensor([len(matrix) - 1, 0, len(matrix) // 2, 0], dtype=torch.int32)
        self.check(weight.lookup(rows.to(self.target.device)), matrix[rows], f"lookup() of {what}")

    def check_bytes(self, module: Module, shard: Shard, weight: Weight) -> None:
        for name, tensor in weight.tensors.items():
            what, device = f"The tensor {name!r} of {module.name}", self.target.device
            assert tensor.device == device, f"{what} is on {tensor.device}, not the target's {device}."
            assert tensor.is_contiguous(), f"{what} is not contiguous. Call contiguous() on it."
            is_whole = tensor.untyped_storage().nbytes() == tensor.nbytes
            assert is_whole, f"{what} is a view that keeps more alive. Call clone() on it."
        held = sum(tensor.nbytes for tensor in weight.tensors.values())
        assert self.specs[module].nbytes(shard, self.target) == held, f"nbytes() of {module.name} is wrong."

    @cached_property
    def _reference(self) -> Blueprint:
        options = {"model": self.sample.reference, **_SMALL_ENGINE, **HOST._asdict()}
        return draw_up(create_host(self.sample.plugins), options)
