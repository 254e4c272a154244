"""What a PEFT adapter's tensors mean for a model. Each is used, known to be harmless, or refused by name."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from torch import Tensor

from engine.plugin import Adapter, CheckpointError, LowRankUpdate, Module, Outline, UnsupportedError, abridge
from engine_lora.peft.config import CONFIG, PeftConfig

_PREFIX = "base_model.model."
# A state dict that was saved by hand still has the adapter's name in it.
_NAME = r"(?:\.default)?"
_ROLES = {
    "down": rf"lora_A{_NAME}\.weight|lora_embedding_A{_NAME}",
    "up": rf"lora_B{_NAME}\.weight|lora_embedding_B{_NAME}",
    "bias": rf"lora_B{_NAME}\.bias",
    "magnitudes": rf"lora_magnitude_vector{_NAME}(?:\.weight)?",
    "base": r"base_layer\.weight",
    "superseded": r"original_module\.weight",
    # With save_embedding_layers, both of these hold the same matrix.
    "wrapped": rf"modules_to_save{_NAME}\.weight",
    "saved": "weight",
}
_ANY_ROLE = "|".join(f"(?P<{role}>{pattern})" for role, pattern in _ROLES.items())
_KEY = re.compile(rf"{re.escape(_PREFIX)}(?P<module>.+?)\.(?:{_ANY_ROLE})")
_FOR_BACKWARD_PASS = ".lora_velora_embed"
_WHOLE_MATRICES = ("base", "superseded", "wrapped", "saved")
# transformers 5 holds a layer's experts in two parameters, round each of which PEFT puts one more wrapper.
_MERGED_EXPERTS = re.compile(r"(.+\.experts)(?:\.base_layer)?")
_MERGED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def interpret(tensors: Mapping[str, Tensor], config: PeftConfig, outline: Outline) -> Adapter:
    updates: dict[Module, LowRankUpdate] = {}
    bases: dict[Module, Tensor] = {}
    saved: dict[Module, Tensor] = {}
    for name, parts in _by_module(tensors, outline).items():
        if module := outline.find(name):
            for role, matrices in ("base", bases), ("wrapped", saved), ("saved", saved):
                matrices |= {module: parts[role]} if role in parts else {}
        if parts.keys() - _WHOLE_MATRICES:
            if config.ups_by_expert and not module and "up" in parts and parts["up"].dim() == 3:
                # Unsloth gives the experts an axis, so that PEFT does not misread them.
                parts["up"] = parts["up"].flatten(1)
            _check_complete(name, parts, config)
            found = (
                [(module, _update(name, parts, config))] if module else _split(name, parts, config, outline)
            )
            for adapted, update in found:
                if updates.setdefault(adapted, update) is not update:
                    raise CheckpointError(f"It adapts {adapted.name} twice. Save the adapter again.")
    _check_saved(saved, config, outline)
    return Adapter(updates, _with_tied(bases, outline) | saved)


def _by_module(tensors: Mapping[str, Tensor], outline: Outline) -> dict[str, dict[str, Tensor]]:
    modules: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    strays: list[str] = []
    unsupported: list[str] = []
    for key, tensor in tensors.items():
        if key.startswith(_PREFIX) and outline.never_uses(key.removeprefix(_PREFIX)):
            continue
        if _FOR_BACKWARD_PASS in key:
            continue
        match = _KEY.fullmatch(key)
        name, role = (match["module"], match.lastgroup or "") if match else ("", "")
        module = outline.find(name)
        if role in _WHOLE_MATRICES:
            fits = module is not None and module.kind in ("embedding", "head")
        else:
            fits = module is not None or (
                role in ("down", "up") and bool(_experts(name, "down_proj", outline))
            )
        if fits and role not in modules[name]:
            modules[name][role] = tensor
        else:
            (strays if ".lora_" in key else unsupported).append(f"{key!r:.200}")
    if strays:
        example = next(site.modules[0].name for site in outline.sites if site.kind == "linear")
        raise CheckpointError(
            f"These of its tensors match no module of the model: {abridge(sorted(strays))}. Check that it "
            f"was trained on this model, for which a name looks like {_PREFIX}{example}.lora_A.weight."
        )
    if unsupported:
        raise UnsupportedError(
            f"It also holds {abridge(sorted(unsupported))}. Of modules_to_save only the embedding and the "
            "head are supported, and no trained bias. Merge the adapter into the model."
        )
    return modules


def _check_complete(name: str, parts: Mapping[str, Tensor], config: PeftConfig) -> None:
    for role, part, is_wanted in (
        ("down", "lora_A", True),
        ("up", "lora_B", True),
        ("bias", "lora_B.bias, for lora_bias,", config.lora_bias),
        ("magnitudes", "lora_magnitude_vector, for use_dora,", config.use_dora),
    ):
        if (role in parts) != is_wanted:
            problem = f"lacks the {part} of" if is_wanted else f"has a {part} that {CONFIG} rules out at"
            raise CheckpointError(f"It {problem} {name!r:.200}. Check that its files belong together.")
    if not (parts["down"].dim() == parts["up"].dim() == 2):
        raise CheckpointError(f"Its lora_A and lora_B of {name!r:.200} should be matrices. Save it again.")


def _check_saved(saved: Mapping[Module, Tensor], config: PeftConfig, outline: Outline) -> None:
    """PEFT skips an entry that names no module, such as a classifier's."""
    for module in (module for site in outline.sites for module in site.modules if module not in saved):
        if any(f".{module.name}".endswith(f".{entry}") for entry in config.modules_to_save):
            raise CheckpointError(
                f"It lacks the weight of {module.name}, which its modules_to_save lists. Check that its "
                "files belong together."
            )


def _update(name: str, parts: Mapping[str, Tensor], config: PeftConfig) -> LowRankUpdate:
    rank, scale = config.rank_and_scale(name)
    _check_rank(name, parts, rank)
    return LowRankUpdate(parts["down"], parts["up"], scale, parts.get("bias"), parts.get("magnitudes"))


def _split(
    name: str, parts: Mapping[str, Tensor], config: PeftConfig, outline: Outline
) -> Iterator[tuple[Module, LowRankUpdate]]:
    """The key does not tell which parameter it is for, or which way round, but the shapes do."""
    down, up = parts["down"], parts["up"]
    for parameter, projections in _MERGED.items():
        experts = list(zip(*(_experts(name, each, outline) for each in projections), strict=True))
        rows = [module.rows for module in experts[0]]
        shape, found = (sum(rows), experts[0][0].columns), (len(up), down.shape[1])
        if found not in (shape, shape[::-1]):
            continue
        rank, scale = config.rank_and_scale(f"{name.removesuffix('.base_layer')}.{parameter}")
        _check_rank(name, parts, rank * len(experts))
        if parameter in config.ups_by_expert:
            up = up.unflatten(1, (-1, rank)).mT.flatten(1)
        # Both as [experts, rank, features].
        downs, ups = down.unflatten(0, (-1, rank)), up.unflatten(1, (rank, -1)).permute(2, 1, 0).contiguous()
        if found != shape or (found == shape[::-1] and config.transposes_experts):
            downs, ups = ups, downs
        for modules, own_down, own_up in zip(experts, downs, ups, strict=True):
            for module, part in zip(modules, own_up.T.split(rows), strict=True):
                yield module, LowRankUpdate(own_down, part, scale)
        return
    raise CheckpointError(
        f"Its lora_A and lora_B of {name!r:.200}, {list(down.shape)} and {list(up.shape)}, fit no "
        "projection of the model's experts. Check that it was trained on this model."
    )


def _check_rank(name: str, parts: Mapping[str, Tensor], rank: int) -> None:
    if (found := (len(parts["down"]), parts["up"].shape[1])) != (rank, rank):
        raise CheckpointError(
            f"Its lora_A and lora_B of {name!r:.200} have the ranks {found}, but by its r and rank_pattern "
            f"they should have {rank}. Check that its files belong together."
        )


def _experts(name: str, projection: str, outline: Outline) -> list[Module]:
    """This projection of each expert, if the name is that of their merged parameters."""
    if not (match := _MERGED_EXPERTS.fullmatch(name)):
        return []
    found = (outline.find(f"{match[1]}.{expert}.{projection}") for expert in itertools.count())
    return list(filter(None, itertools.takewhile(bool, found)))


def _with_tied(bases: dict[Module, Tensor], outline: Outline) -> dict[Module, Tensor]:
    """PEFT loads a base layer in place, and so into whatever is tied to it."""
    for site in outline.sites:
        if site.tied_to and (other := outline.find(site.tied_to)):
            pair = site.modules[0], other
            bases = {each: bases[one] for one in pair if one in bases for each in pair} | bases
    return bases
