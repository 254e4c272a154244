"""Start-up as far as it goes without weights: open the checkpoint, negotiate, and plan."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import torch

from engine.errors import CheckpointError, EngineError, OptionError, UnsupportedError, first_line
from engine.loading.capabilities import CPU_REPLAY, CUDA_GRAPHS, EXPERTS
from engine.loading.config import read_config
from engine.loading.devices import Hardware, choose_hardware
from engine.loading.fitting import Fitter
from engine.loading.named_formats import check_formats_found, find_named_formats
from engine.loading.paging import Paging, lay_out_pages
from engine.loading.skeleton import DeclaredSite, Skeleton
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
    Settings,
    SiteOutline,
    Target,
)
from engine.plugin.capabilities import negotiate
from engine.plugin.host import PluginHost

_LARGE_GPU_BYTES = 70 * 2**30


@dataclass(frozen=True)
class Blueprint:
    """A plan, with the objects that it was made from and that loading needs."""

    plan: Plan
    host: PluginHost
    settings: Settings
    checkpoint: Checkpoint
    target: Target
    skeleton: Skeleton
    architecture: Architecture
    model: Model
    paging: Paging
    outline: Outline
    fitter: Fitter
    placement: Placement | None


def draw_up(host: PluginHost, values: Mapping[str, object], *, may_imagine: bool = False) -> Blueprint:
    """A plan that is only to be shown may imagine the card that `gpu_memory` describes."""
    settings = Settings(values, host.options)
    options = settings.core
    with host.hooks() as hooks:
        checkpoint: Checkpoint = hooks.engine_open_checkpoint(settings=settings)
    checkpoint.config = read_config(checkpoint, host, options.hf_overrides or {})
    architecture = find_architecture(checkpoint.config, host.architectures)
    named_formats = find_named_formats(host, checkpoint, options)
    hardware = choose_hardware(options, checkpoint.config, architecture, may_imagine)

    skeleton = Skeleton(checkpoint, host, settings, hardware.target.dtype)
    model = _build(architecture, checkpoint, skeleton)
    skeleton.check_complete()
    formats = {spec.format for spec in skeleton.specs.values()}
    check_formats_found(named_formats, formats, checkpoint)

    # The other kind of device's graphs would always fall back, which is not worth a line.
    foreign = CUDA_GRAPHS if hardware.target.device.type == "cpu" else CPU_REPLAY
    features = [feature for feature in _wanted_features(host, settings) if feature is not foreign]
    layers = [EXPERTS] if any(site.kind == "grouped" for site in skeleton.sites) else []
    parties = [*hardware.components, architecture, *layers, *formats, *features]
    agreement = negotiate(parties)
    _refuse(conflict.with_fix() for conflict in agreement.refusals)

    max_num_seqs, max_num_tokens = _batch_limits(options, hardware)
    max_model_len = _context_limit(options, model)
    paging = lay_out_pages(skeleton.caches, options.block_size, max_model_len)
    draft = Plan(
        model=checkpoint.name,
        architecture=architecture.name,
        device=str(hardware.target.device),
        dtype=hardware.components[1].name,
        kernels=hardware.target.kernel_set,
        formats=_weight_bytes(skeleton, hardware.target),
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
        block_bytes=options.block_size * paging.values_per_token * hardware.target.dtype.itemsize,
        num_blocks=0,
        cache_groups=paging.groups,
        kv_stale_after=_stale_after(skeleton),
    )
    sites = tuple(_outline_site(site, skeleton, hardware.target) for site in skeleton.sites)
    outline = Outline(architecture, checkpoint.config, sites, hardware.target)
    fitter = Fitter(host, settings, outline, hardware, draft, partial(_is_possible, host, parties))
    plan, placement = fitter.fit()
    with host.hooks() as hooks:
        _refuse(hooks.engine_check_plan(plan=plan, settings=settings))
    return Blueprint(
        plan,
        host,
        settings,
        checkpoint,
        hardware.target,
        skeleton,
        architecture,
        model,
        paging,
        outline,
        fitter,
        placement,
    )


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


def _outline_site(site: DeclaredSite, skeleton: Skeleton, target: Target) -> SiteOutline:
    own = () if site.tied_to else site.modules
    sizes = tuple(skeleton.specs[module].nbytes(module.whole, target) for module in own)
    return SiteOutline(site.kind, site.modules, sizes, site.experts_per_token, site.tied_to)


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


def _weight_bytes(skeleton: Skeleton, target: Target) -> dict[str, int]:
    by_format: Counter[str] = Counter()
    for module, spec in skeleton.specs.items():
        by_format[spec.format.name] += spec.nbytes(module.whole, target)
    num_biases = sum(math.prod(bias.shape) for site in skeleton.sites for bias in site.biases)
    by_format["dense"] += num_biases * target.compute_dtype.itemsize
    by_format["dense"] += sum(vector.info.shape[0] for vector in skeleton.vectors) * torch.float32.itemsize
    return dict(by_format)
