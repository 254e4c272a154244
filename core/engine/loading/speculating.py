"""Adds a plugin's speculation to a rank's plan, and plans its draft model beside the engine's own."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from engine.errors import EngineError, InsufficientMemoryError, PluginError, UnsupportedError
from engine.loading.blueprint import Blueprint
from engine.loading.seats import Seat
from engine.plugin import Batch, DraftModel, Model, Rank, Speculation, State, traits
from engine.plugin.host import PluginHost

DrawUp: TypeAlias = Callable[[PluginHost, Mapping[str, object], Seat], Blueprint]
_SHARED_OPTIONS = {"block_size", "download_dir", "enforce_eager", "gpu_memory", "kernels", "kv_cache_dtype"}
# Of the draft model's steps.
_MOST_SEQUENCES, _MOST_TOKENS = 64, 512
# Models with one tokenizer pad its vocabulary differently, but by no more than this.
_MOST_PADDING = 1024


def add_speculation(blueprint: Blueprint, draw_up: DrawUp) -> Blueprint:
    """Before any memory is given out."""
    if not (speculation := _ask_plugins(blueprint)):
        return blueprint
    # A draft follows its sequence's own token in the step.
    longest = min(speculation.max_tokens, blueprint.plan.max_chunk_tokens - 1)
    plan = replace(blueprint.plan, max_draft_tokens=longest, draft_source=speculation.source)
    blueprint = replace(blueprint, plan=plan)
    # Cutting so small a model would cost more in communication than it saves.
    if speculation.draft_model and plan.rank.part == 0:
        try:
            small = _plan_draft_model(blueprint, speculation.draft_model, draw_up)
        except EngineError as error:
            error.args = (f"With the draft model: {error}",)
            raise
        plan = replace(plan, reserved={speculation.feature: small.plan.weight_bytes + small.plan.kv_bytes})
        blueprint = replace(blueprint, plan=plan, draft_model=small)
    return replace(blueprint, fitter=replace(blueprint.fitter, sketch=plan, speculation=speculation))


def _ask_plugins(blueprint: Blueprint) -> Speculation | None:
    host, plan = blueprint.host, blueprint.plan
    with host.hooks() as hooks:
        answers: list[Speculation] = hooks.engine_speculate(
            outline=blueprint.outline, plan=plan, settings=blueprint.settings
        )
    providers = [host.provider("feature", each.feature).name for each in answers]
    if len(answers := [each for each in answers if each.feature in plan.features]) > 1:
        raise PluginError(f"Plugins {' and '.join(sorted(map(repr, providers)))} each speculate. Keep one.")
    # Its feature should have asked for that, but the output would be wrong.
    if answers and (blueprint.skeleton.states or plan.parallelism.pipeline > 1):
        raise PluginError(
            f"Feature {answers[0].feature!r} speculates, which neither a pipeline nor a model with states "
            "allows. It should require traits.REWINDABLE of the model, and lack traits.PIPELINE_SAFE."
        )
    return answers[0] if answers else None


def _plan_draft_model(blueprint: Blueprint, wanted: DraftModel, draw_up: DrawUp) -> Blueprint:
    options, plan = blueprint.settings.core, blueprint.plan
    fields = (field for each in blueprint.host.options for field in each.model_fields.items())
    shared = _SHARED_OPTIONS | {name for name, field in fields if field.is_required()}
    values = {
        **{name: value for name, value in blueprint.settings.as_values().items() if name in shared},
        "load_format": "dummy" if options.load_format == "dummy" else "auto",
        **wanted.options,
        **({"revision": commit} if (commit := blueprint.seat.draft_commit) else {}),
        "device": plan.device,
        "dtype": plan.dtype,
        "max_num_seqs": min(plan.max_num_samples, _MOST_SEQUENCES),
        "max_num_batched_tokens": _MOST_TOKENS,
        "num_gpu_blocks_override": -(-wanted.context // plan.block_size),
    }
    try:
        small = draw_up(blueprint.host.copy(), values, replace(blueprint.seat, rank=Rank()))
    except InsufficientMemoryError:
        # Its advice would name options that the user has not set, and cannot.
        raise InsufficientMemoryError(
            f"{values['model']} and a cache of {wanted.context:,} tokens for it do not fit {plan.device} "
            "even by themselves. Choose a smaller one, or a shorter context for it."
        ) from None
    own_size, size = small.model.vocab_size, blueprint.model.vocab_size
    if traits.REWINDABLE not in small.architecture.traits or small.skeleton.states:
        raise UnsupportedError(
            f"{small.plan.model} ({small.plan.architecture}) cannot take back a rejected token. "
            "Choose one with attention in every layer."
        )
    if abs(own_size - size) > _MOST_PADDING:
        raise UnsupportedError(
            f"{small.plan.model} has {own_size:,} tokens, and {plan.model} has {size:,}. "
            "Choose one with the same tokenizer."
        )
    # Past that length, all its keys would change.
    longest = min(small.plan.max_model_len, small.plan.kv_stale_after or small.plan.max_model_len)
    model = small.model if own_size == size else _Resized(small.model, size)
    return replace(small, plan=replace(small.plan, max_model_len=longest), model=model)


class _Resized:
    """A model with its vocabulary cut or padded to another size."""

    def __init__(self, model: Model, vocab_size: int) -> None:
        self._model, self.vocab_size = model, vocab_size
        self.max_positions, self.state_widths = model.max_positions, model.state_widths

    def enter(self, token_ids: Tensor, batch: Batch) -> State:
        return self._model.enter(token_ids.clamp(max=self._model.vocab_size - 1), batch)

    def leave(self, state: State, batch: Batch) -> Tensor:
        return self._model.leave(state, batch)

    def logits(self, hidden: Tensor, batch: Batch) -> Tensor:
        padding = self.vocab_size - self._model.vocab_size
        return functional.pad(self._model.logits(hidden, batch), (0, padding), value=-torch.inf)
