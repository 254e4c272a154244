"""What the weights of every format must do."""

import itertools
from dataclasses import replace

import torch

from engine.loading.dense import DenseWeight
from engine.loading.experts import stack_experts
from engine.testing.probes import holds_tensor
from engine.testing.subject import Subject

# Kernels tend to change at powers of two.
_TOKEN_COUNTS = (1, 2, 3, 8, 9, 17, 33, 70, 300, 1100)


class WeightChecks:
    def test_every_weight_dequantizes_to_the_reference(self, subject: Subject) -> None:
        for module in subject.specs:
            subject.check(subject.load(module).dequantize(), subject.matrix(module), module.name)

    def test_the_plan_counts_its_bytes(self, subject: Subject) -> None:
        for module, weight in subject.examples():
            subject.check_bytes(module, module.whole, weight)

    def test_products_of_any_number_of_tokens(self, subject: Subject) -> None:
        for module, weight in subject.examples():
            subject.check_product(weight, subject.matrix(module), module.name, _TOKEN_COUNTS)

    def test_rows_are_looked_up(self, subject: Subject) -> None:
        for module, weight in subject.examples():
            subject.check_lookup(weight, subject.matrix(module), module.name)

    def test_padding_rows_leave_the_others_alone(self, subject: Subject) -> None:
        for (module, weight), num_tokens in itertools.product(subject.examples(), (2, 40)):
            x = subject.inputs(num_tokens, module.columns)
            x[-1] = torch.nan
            expected = x[:-1].cpu().float() @ subject.matrix(module).T
            subject.check(weight.apply(x)[:-1], expected, f"apply() of {module.name} beside NaN")

    def test_applying_changes_nothing(self, subject: Subject) -> None:
        for module, weight in subject.examples():
            x = subject.inputs(3, module.columns)
            given = [x, *weight.tensors.values()]
            before, attributes = [tensor.clone() for tensor in given], set(vars(weight))
            first = weight.apply(x)
            kept = first.clone()
            weight.apply(subject.inputs(3, module.columns, seed=1))
            assert all(map(torch.equal, given, before)), "apply() wrote to its input or to a tensor."
            assert set(vars(weight)) == attributes, "apply() cached something."
            assert torch.equal(first, kept), "apply() reuses the memory of its result."

    # A shared tensor may date from an engine, which loads in this mode.
    @torch.inference_mode()
    def test_it_can_be_moved_by_its_tensors(self, subject: Subject) -> None:
        for module, weight in subject.examples():
            others = [value for name, value in vars(weight).items() if name not in ("tensors", "target")]
            others += [vars(tensor) for tensor in weight.tensors.values()]
            assert not holds_tensor(others), "A tensor is kept outside Weight.tensors."
            weight.apply(subject.inputs(1, module.columns))
            moved = weight.with_tensors({name: tensor.clone() for name, tensor in weight.tensors.items()})
            try:
                for tensor in weight.tensors.values():
                    tensor.zero_()
                subject.check_product(moved, subject.matrix(module), f"{module.name}, moved,")
            finally:
                # Weights may share a tensor, such as a table of values.
                for name, tensor in weight.tensors.items():
                    tensor.copy_(moved.tensors[name])

    def test_it_ignores_torchs_defaults(self, subject: Subject) -> None:
        module = next(iter(subject.specs))
        x, default = subject.inputs(3, module.columns), torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            weight = subject.load(module)
            with torch.device("meta"):
                result = weight.apply(x)
        finally:
            torch.set_default_dtype(default)
        subject.check_bytes(module, module.whole, weight)
        subject.check(result, x.cpu().float() @ subject.matrix(module).T, f"apply() of {module.name}")

    def test_it_joins_rightly_or_declines(self, subject: Subject) -> None:
        firsts = [modules[0] for modules in subject.varieties]
        candidates = [modules[:3] for modules in subject.varieties if len(modules) > 1]
        candidates += [[a, b] for a, b in itertools.permutations(firsts, 2) if a.columns == b.columns]
        candidates += [
            list(site.modules) for site in subject.blueprint.skeleton.sites[:5] if site.kind == "linear"
        ]
        for modules in candidates:
            if len(modules) > 1 and all(module in subject.specs for module in modules):
                first, *others = map(subject.load, modules)
                if joined := first.join(others):
                    names = " and ".join(module.name for module in modules)
                    matrix = torch.cat(list(map(subject.matrix, modules)))
                    subject.check_product(joined, matrix, names)
                    subject.check_lookup(joined, matrix, names)

        matrix = subject.matrix(firsts[0])
        foreign = DenseWeight(
            {"weight": matrix.to(subject.target.device, subject.target.dtype)}, subject.target
        )
        if joined := subject.load(firsts[0]).join([foreign]):
            subject.check_product(joined, matrix.repeat(2, 1), f"{firsts[0].name} and a dense weight")

    def test_its_weights_serve_as_experts(self, subject: Subject) -> None:
        for modules, num_tokens in itertools.product(subject.varieties, (1, 5, 150)):
            experts = [modules[-1], modules[0], modules[len(modules) // 2], modules[0]]
            stacks = stack_experts([{0: subject.load(module)} for module in experts], [None] * len(experts))
            routing = subject.route(num_tokens, len(experts), top_k=2)
            chosen = routing.experts.flatten().cpu()
            # Expert 1 is elsewhere, and the others are in one another's slots.
            slots = torch.tensor([2, -1, 0, 1], dtype=torch.int32)
            if len(stacks) == 1 and num_tokens == 5:
                stacks = (replace(stacks[0], slots=slots.to(subject.target.device)),)
                chosen = slots[chosen].where(chosen >= 0, -1)
            matrices = list(map(subject.matrix, experts))
            for num_rows in (num_tokens, len(chosen)):
                x = subject.inputs(num_rows, modules[0].columns)
                by_pair = x.cpu().float().repeat_interleave(len(chosen) // num_rows, 0)
                expected = sum(
                    (chosen == slot)[:, None] * (by_pair @ each.T) for slot, each in enumerate(matrices)
                )
                result = torch.stack([stack.apply_grouped(x, routing) for stack in stacks]).sum(0)
                subject.check(result, torch.as_tensor(expected), f"apply_stack() of {modules[0].name}")
