"""Start-up as far as it goes without weights: open the checkpoint, negotiate, and plan."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch

from engine.errors import (
    CheckpointError,
    EngineError,
    InsufficientMemoryError,
    OptionError,
    UnsupportedError,
    first_line,
)
from engine.loading.capabilities import CPU_REPLAY, CUDA_GRAPHS, EXPERTS
from engine.loading.config import read_config
from engine.loading.devices import Hardware, Seat, choose_hardware
from engine.loading.fitting import Fitter
from engine.loading.named_formats import check_formats_found, find_named_formats
from engine.loading.ranks import agree, combine
from engine.loading.shares import Division, Share
from engine.loading.skeleton import Skeleton
from engine.models.registry import find_architecture
from engine.plugin import (
    Architecture,
    Checkpoint,
    Component,
    CoreOptions,
    Feature,
    Model,
    Outline,
    Placement,
    Plan,
    Rank,
    Settings,
    Target,
)
from engine.plugin.capabilities import negotiate
from engine.plugin.host import PluginHost

_LARGE_GPU_BYTES = 70 * 2**30


@dataclass(frozen=True)
class Blueprint:
    """One rank's plan, with the objects that it was made from and that loading needs."""

    plan: Plan
    host: PluginHost
    settings: Settings
    checkpoint: Checkpoint
    skeleton: Skeleton
    architecture: Architecture
    model: Model
    share: Share
    fitter: Fitter
    placement: Placement | None

    @property
    def outline(self) -> Outline:
        return self.fitter.outline

    @property
    def target(self) -> Target:
        return self.fitter.hardware.target

    @property
    def seat(self) -> Seat:
        hardware = self.fitter.hardware
        return Seat(self.plan.rank, self.plan.device, hardware.memory_bytes, hardware.host_bytes)


def draw_up(host: PluginHost, values: Mapping[str, object], *, may_imagine: bool = False) -> Blueprint:
    """The first rank's, which is usually the only one."""
    return draw_up_ranks(host, values, may_imagine=may_imagine)[0]


def plan_of(blueprints: Iterable[Blueprint]) -> Plan:
    return combine([blueprint.plan for blueprint in blueprints])


def draw_up_ranks(
    host: PluginHost, values: Mapping[str, object], *, may_imagine: bool = False, seat: Seat | None = None
) -> list[Blueprint]:
    """For every rank in order, or for the one that has this seat.

    A plan that is only to be shown may imagine the cards that `gpu_memory` describes.
    """
    settings = Settings(values, host.options)
    options = settings.core
    with host.hooks() as hooks:
        checkpoint: Checkpoint = hooks.engine_open_checkpoint(settings=settings)
    checkpoint.config = read_config(checkpoint, host, options.hf_overrides or {})
    architecture = find_architecture(checkpoint.config, host.architectures)
    named_formats = find_named_formats(host, checkpoint, options)
    hardware = choose_hardware(options, checkpoint.config, architecture, may_imagine, seat)
    smallest = min(hardware.values(), key=lambda each: each.memory_bytes)

    skeleton = Skeleton(checkpoint, host, settings, smallest.target.dtype)
    model = _build(architecture, checkpoint, skeleton)
    skeleton.check_complete()
    formats = {spec.format for spec in skeleton.specs.values()}
    check_formats_found(named_formats, formats, checkpoint)

    # The other kind of device's graphs would always fall back, which is not worth a line.
    foreign = CUDA_GRAPHS if smallest.target.device.type == "cpu" else CPU_REPLAY
    features = [feature for feature in _wanted_features(host, settings) if feature is not foreign]
    layers = [EXPERTS] if any(site.kind == "grouped" for site in skeleton.sites) else []
    parties = [*smallest.components, architecture, *layers, *formats, *features]
    agreement = negotiate(parties)
    _refuse(conflict.with_fix() for conflict in agreement.refusals)

    max_num_seqs, max_num_tokens = _batch_limits(options, smallest)
    max_model_len = _context_limit(options, model)
    division = Division(skeleton, smallest.target, options, _stage_capacities(hardware), max_model_len)
    whole = Outline(architecture, checkpoint.config, tuple(division.whole.values()), smallest.target)
    common = Plan(
        model=checkpoint.name,
        architecture=architecture.name,
        device="",
        dtype=smallest.components[1].name,
        kernels=smallest.target.kernel_set,
        formats={},
        reserved={},
        features=tuple(part.name for part in agreement.active if isinstance(part, Feature)),
        fallbacks={name: str(conflict) for name, conflict in agreement.fallbacks.items()},
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_num_tokens,
        max_chunk_tokens=min(options.long_prefill_token_threshold or max_num_tokens, max_num_tokens),
        max_model_len=max_model_len,
        model_max_len=model.max_positions,
        activation_bytes=0,
        block_size=options.block_size,
        block_bytes=0,
        num_blocks=0,
        cache_groups=division.groups,
        kv_stale_after=_stale_after(skeleton),
        parallelism=options.parallelism,
    )

    def draft_for(rank: Rank) -> Blueprint:
        share, target = division.share_of(rank), hardware[rank].target
        draft = replace(
            common,
            device=str(target.device),
            rank=rank,
            first_layer=share.layers.start,
            num_layers=len(share.layers),
            formats=share.count_bytes(skeleton, target),
            block_bytes=options.block_size * share.paging.values_per_token * target.dtype.itemsize,
        )
        outline = replace(whole, sites=tuple(share.sites.values()), target=target, part_of=whole)
        fitter = Fitter(host, settings, outline, hardware[rank], draft, partial(_is_possible, host, parties))
        return Blueprint(
            draft, host, settings, checkpoint, skeleton, architecture, model, share, fitter, None
        )

    return _fit_all([draft_for(rank) for rank in hardware])


def _fit_all(drafts: list[Blueprint]) -> list[Blueprint]:
    fits = {}
    # If one does not fit, the advice for the fullest will do for the others.
    for draft in sorted(drafts, key=lambda each: each.seat.memory_bytes - each.plan.weight_bytes):
        try:
            fits[draft.plan.rank] = draft.fitter.fit()
        except InsufficientMemoryError as error:
            error.args = (f"On {draft.plan.rank_name}: {error}",) if len(drafts) > 1 else error.args
            raise
    blueprints = []
    for draft in drafts:
        plan, placement = fits[draft.plan.rank]
        plan = agree(plan, [fit.plan for rank, fit in fits.items() if rank.replica == plan.rank.replica])
        with draft.host.hooks() as hooks:
            _refuse(hooks.engine_check_plan(plan=plan, settings=draft.settings))
        blueprints.append(replace(draft, plan=plan, placement=placement))
    return blueprints


def _stage_capacities(hardware: Mapping[Rank, Hardware]) -> list[int]:
    """The least memory that any rank of each stage has."""
    stages = sorted({rank.stage for rank in hardware})
    return [min(each.memory_bytes for rank, each in hardware.items() if rank.stage == s) for s in stages]


def _build(architecture: Architecture, checkpoint: Checkpoint, skeleton: Skeleton) -> Model:
    try:
        # The process may have another default device, and constants are computed here.
        with torch.device("cpu"):
            return architecture.build(checkpoint.config, skeleton)
    except EngineError:
        raise
    except Exception as error:
        raise CheckpointError(
            f"The config of {checkpoint.name} does not describe a {architecture.name} model "
            f"({type(error).__name__}: {first_line(error)}). Check for missing or mistyped entries."
        ) from error


def _refuse(reasons: Iterable[str]) -> None:
    if lines := [f"\n  - {reason}" for reason in reasons]:
        raise UnsupportedError("This combination cannot run:" + "".join(lines))


def _wanted_features(host: PluginHost, settings: Settings) -> list[Component]:
    wanted: list[Component] = [p for p in host.components if isinstance(p, Feature) and p.wanted(settings)]
    for feature in wanted:
        host.provider("feature", feature.name).check_available()
    return wanted


def _is_possible(host: PluginHost, parties: Iterable[Component], name: str) -> bool:
    named = [part for part in host.components if isinstance(part, Feature) and part.name == name]
    return bool(named) and not negotiate([*parties, *named]).refusals


def _context_limit(options: CoreOptions, model: Model) -> int:
    if options.max_model_len and options.max_model_len > model.max_positions:
        raise OptionError(
            f"max_model_len={options.max_model_len} is past the model's {model.max_positions} positions. "
            "Lower it, or extend the model's RoPE scaling through hf_overrides."
        )
    return options.max_model_len or model.max_positions


def _stale_after(skeleton: Skeleton) -> int | None:
    lengths = sorted({cache.stale_after for cache in skeleton.caches if cache.stale_after})
    if len(lengths) > 1:
        raise UnsupportedError(
            f"The layers change their RoPE at different lengths, {lengths}. Give them all the same one."
        )
    return lengths[0] if lengths else None


def _batch_limits(options: CoreOptions, hardware: Hardware) -> tuple[int, int]:
    if hardware.target.device.type == "cpu":
        num_sequences, num_tokens = 128, 1024
    elif hardware.memory_bytes >= _LARGE_GPU_BYTES:
        num_sequences, num_tokens = 1024, 8192
    else:
        num_sequences, num_tokens = 256, 2048
    num_sequences = options.max_num_seqs or num_sequences
    num_tokens = options.max_num_batched_tokens or max(num_tokens, num_sequences)
    return min(num_sequences, num_tokens), num_tokens
