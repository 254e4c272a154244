"""Start-up as far as it goes without weights: open the checkpoint, negotiate, and plan."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch

from engine.errors import CheckpointError, EngineError, OptionError, UnsupportedError, first_line
from engine.loading.allotting import fit_all, measure_stages
from engine.loading.blueprint import Blueprint
from engine.loading.capabilities import CPU_REPLAY, CUDA_GRAPHS, EXPERTS
from engine.loading.config import read_config
from engine.loading.devices import Hardware, choose_hardware
from engine.loading.fitting import Fitter
from engine.loading.named_formats import check_formats_found, find_named_formats
from engine.loading.ranks import combine
from engine.loading.seats import Seat, find_seats, imagine_seats, take_seat
from engine.loading.shares import Division
from engine.loading.skeleton import Skeleton
from engine.loading.speculating import add_speculation
from engine.models.registry import find_architecture
from engine.plugin import (
    Architecture,
    Checkpoint,
    Component,
    CoreOptions,
    Feature,
    Model,
    Outline,
    Plan,
    Settings,
)
from engine.plugin.capabilities import negotiate
from engine.plugin.host import PluginHost

logger = logging.getLogger(__name__)
_LARGE_GPU_BYTES = 70 * 2**30
_KV_DTYPES = {"fp8": "float8_e4m3fn", "fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}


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
    # An example of vLLM's has this, so it is not refused. Only the front, which has no seat, speaks.
    if "max_model_len" in (options.hf_overrides or {}) and not seat:
        logger.warning("max_model_len has no effect within hf_overrides. Give it as an option of its own.")
    architecture = find_architecture(checkpoint.config, host.architectures)
    named_formats = find_named_formats(host, checkpoint, options)
    all_hardware = _find_hardware(options, checkpoint, architecture, may_imagine, seat)
    # They differ only in their devices and memory.
    first = all_hardware[0]

    skeleton = Skeleton(checkpoint, host, settings, first.target.dtype)
    model = _build(architecture, checkpoint, skeleton)
    skeleton.check_complete()
    check_formats_found(named_formats, skeleton.formats, checkpoint)

    parties = _list_parties(host, settings, first, architecture, skeleton)
    common = _sketch_for_all_ranks(options, checkpoint, first, architecture, skeleton, model, parties)
    division = Division(skeleton, first.target, options, common.max_model_len)
    sites, unused = tuple(division.whole.values()), tuple(skeleton.unused)
    whole = Outline(architecture, checkpoint.config, sites, first.target, unused=unused)

    def sketch_for(hardware: Hardware, stages: Sequence[range]) -> Blueprint:
        share, target = division.share_of(hardware.seat.rank, stages), hardware.target
        token_bytes = share.paging.values_per_token * getattr(torch, common.kv_dtype).itemsize
        sketch = replace(
            common,
            device=hardware.seat.device,
            rank=hardware.seat.rank,
            first_layer=share.layers.start,
            num_layers=len(share.layers),
            formats=share.count_bytes(skeleton, target),
            cache_groups=share.paging.groups,
            block_bytes=options.block_size * token_bytes,
            state_bytes=share.state_bytes,
        )
        outline = replace(whole, sites=tuple(share.sites.values()), target=target, part_of=whole)
        fitter = Fitter(host, settings, outline, hardware, sketch, partial(_is_possible, host, parties))
        return Blueprint(sketch, host, settings, checkpoint, skeleton, architecture, model, share, fitter)

    stages = division.choose_stages([1] * options.pipeline_parallel_size)
    if len(stages) > 1 and not options.pipeline_layers:
        # What a stage needs beside its layers hardly depends on how many it has.
        stages = division.choose_stages(measure_stages([sketch_for(each, stages) for each in all_hardware]))

    def draw_up_beside(host: PluginHost, values: Mapping[str, object], seat: Seat) -> Blueprint:
        return draw_up_ranks(host, values, may_imagine=may_imagine, seat=seat)[0]

    blueprints = fit_all([add_speculation(sketch_for(each, stages), draw_up_beside) for each in all_hardware])
    for blueprint in blueprints:
        with host.hooks() as hooks:
            _refuse(hooks.engine_check_plan(plan=blueprint.plan, settings=settings))
    return blueprints


def _find_hardware(
    options: CoreOptions,
    checkpoint: Checkpoint,
    architecture: Architecture,
    may_imagine: bool,
    seat: Seat | None,
) -> list[Hardware]:
    is_imagined = bool(may_imagine and options.gpu_memory and options.device != "cpu")
    if seat:
        seats = [seat if is_imagined else take_seat(seat, options)]
    else:
        seats = (imagine_seats if is_imagined else find_seats)(options)
    return [choose_hardware(each, options, checkpoint.config, architecture, is_imagined) for each in seats]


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


def _list_parties(
    host: PluginHost, settings: Settings, hardware: Hardware, architecture: Architecture, skeleton: Skeleton
) -> list[Component]:
    """All that has a say in the negotiation."""
    # The other kind of device's graphs would always fall back, which is not worth a line.
    foreign = CUDA_GRAPHS if hardware.target.device.type == "cpu" else CPU_REPLAY
    features = [feature for feature in _wanted_features(host, settings) if feature is not foreign]
    layers = [EXPERTS] if any(site.kind == "grouped" for site in skeleton.sites) else []
    device, dtype = hardware.device_component, hardware.dtype_component
    return [device, dtype, architecture, *layers, *skeleton.formats, *features]


def _sketch_for_all_ranks(
    options: CoreOptions,
    checkpoint: Checkpoint,
    hardware: Hardware,
    architecture: Architecture,
    skeleton: Skeleton,
    model: Model,
    parties: Sequence[Component],
) -> Plan:
    """The features and limits. What depends on a rank's share or memory is left empty."""
    agreement = negotiate(parties)
    _refuse(conflict.with_fix() for conflict in agreement.refusals)
    max_num_seqs, max_num_tokens = _batch_limits(options, hardware.seat)
    dtype = hardware.dtype_component.name
    return Plan(
        model=checkpoint.name,
        architecture=architecture.name,
        device="",
        dtype=dtype,
        kernels=hardware.target.kernel_set,
        formats={},
        reserved={},
        features=tuple(part.name for part in agreement.active if isinstance(part, Feature)),
        fallbacks={name: str(conflict) for name, conflict in agreement.fallbacks.items()},
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_num_tokens,
        max_chunk_tokens=min(options.long_prefill_token_threshold or max_num_tokens, max_num_tokens),
        max_model_len=_context_limit(options, model),
        model_max_len=model.max_positions,
        activation_bytes=0,
        block_size=options.block_size,
        block_bytes=0,
        num_blocks=0,
        cache_groups=(),
        kv_stale_after=_stale_after(skeleton),
        kv_dtype=_kv_dtype(options, dtype),
        num_states=1 if skeleton.states else 0,
        parallelism=options.parallelism,
    )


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


def _kv_dtype(options: CoreOptions, dtype: str) -> str:
    asked = options.kv_cache_dtype
    if asked not in ("auto", dtype, *_KV_DTYPES):
        raise OptionError(
            f"kv_cache_dtype is {asked!r}, but an unquantized cache has the model's dtype, which is "
            f"{dtype}. Leave it at 'auto', or set dtype={asked!r} too."
        )
    return _KV_DTYPES.get(asked, dtype)


def _batch_limits(options: CoreOptions, seat: Seat) -> tuple[int, int]:
    if seat.device == "cpu":
        num_sequences, num_tokens = 128, 1024
    elif seat.least_memory_bytes >= _LARGE_GPU_BYTES:
        num_sequences, num_tokens = 1024, 8192
    else:
        num_sequences, num_tokens = 256, 2048
    num_sequences = options.max_num_seqs or num_sequences
    num_tokens = options.max_num_batched_tokens or max(num_tokens, num_sequences)
    return min(num_sequences, num_tokens), num_tokens
