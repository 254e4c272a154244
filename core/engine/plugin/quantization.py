"""What a checkpoint says about its format, read once and checked."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self, cast
from weakref import WeakKeyDictionary

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

from engine.errors import UnsupportedError
from engine.plugin.capabilities import Format
from engine.plugin.checkpoint import Checkpoint
from engine.plugin.options import explain
from engine.plugin.settings import Settings
from engine.plugin.weights import Module

__all__ = [
    "GroupSize",
    "QuantizationConfig",
    "Unset",
    "compile_pattern",
    "names_of",
    "quantizes_on_load",
    "stated_quantization",
]

_known: WeakKeyDictionary[Checkpoint, dict[type, object]] = WeakKeyDictionary()
_stated: WeakKeyDictionary[Checkpoint, dict[str, Any]] = WeakKeyDictionary()
# What multimodal checkpoints, transformers 5 in memory, and text-only checkpoints call the same text model.
_NESTINGS = (
    ("language_model.model.", f"model.{3 * 'language_model.'}", "model.language_model.", "model."),
    ("language_model.lm_head", "lm_head"),
)
# As in transform_config.config_groups.u.apply.0.location.
_DEEPEST_ENTRY = 6


def _check_group_size(size: int) -> int:
    if size < 1 and size != -1:
        raise ValueError("should be positive, or -1 for one group")
    return size


def _check_unset(value: object) -> None:
    if value:
        raise ValueError("should not be set")


GroupSize = Annotated[int, AfterValidator(_check_group_size)]
Unset = Annotated[object, AfterValidator(_check_unset)]
"""For an entry that would mean another layout, or arithmetic besides the product."""


def stated_quantization(checkpoint: Checkpoint) -> dict[str, Any]:
    """The `quantization_config` of its config."""
    # Asked for each module, and transformers takes microseconds over an attribute.
    if (stated := _stated.get(checkpoint)) is None:
        found = getattr(checkpoint.config, "quantization_config", None)
        stated = _stated[checkpoint] = found if isinstance(found, dict) else {}
    return stated


def quantizes_on_load(weight_format: Format, checkpoint: Checkpoint, settings: Settings) -> bool:
    """Whether the format was asked for, of a checkpoint that is in none."""
    return (
        weight_format.goes_by(settings.core.quantization)
        and not stated_quantization(checkpoint)
        and (checkpoint.is_dummy or not checkpoint.has_packed_tensors)
    )


def names_of(module: Module) -> list[str]:
    """Its own name first, and then those by which a config's rules may know it."""
    for prefixes in _NESTINGS:
        if own := next(filter(module.name.startswith, prefixes), None):
            return [module.name, *(each + module.name.removeprefix(own) for each in prefixes if each != own)]
    return [module.name]


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """For a validator, which may raise only `ValueError`."""
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r} should be a regular expression of Python's: {error}") from None


class QuantizationConfig(BaseModel):
    """Subclass this with a field for each entry that matters. A value that does not fit is refused by name.

    The defaults describe the format's dummy weights.
    """

    model_config = ConfigDict(frozen=True, defer_build=True)

    weight_format: ClassVar[Format]
    tensor_names: ClassVar[tuple[str, ...]]
    """A module that has any of these tensors is in the format."""
    filename: ClassVar[str | None] = None
    """Holds the entries that config.json lacks, perhaps all of them."""
    spellings: ClassVar[Mapping[str, str]] = {}
    """Other names of entries, each with its field. Of two names the later counts, which an override is."""
    way_out: ClassVar[str] = "Use another export of the model."
    """Follows the refusal of a variant."""

    @classmethod
    def for_module(cls, module: Module, checkpoint: Checkpoint, settings: Settings) -> Self | None:
        """The config, if the module is in the format. Its tensors decide, as skip lists cannot be trusted."""
        if (known := _known.get(checkpoint)) is None:
            known = _known[checkpoint] = {}
        # This is asked of every format for every module, and there may be tens of thousands.
        if cls in known and known[cls] is None:
            return None
        is_own = cls.holds(module, checkpoint)
        # A module that is neither dense nor ours may be in a variant that the config names.
        if not is_own and f"{module.name}.weight" in checkpoint.tensors:
            return None
        if cls not in known:
            known[cls] = cls._read(checkpoint, settings)
        config = cast(Self | None, known[cls])
        return config if config and (config.converts(module) if checkpoint.is_dummy else is_own) else None

    @classmethod
    def holds(cls, module: Module, checkpoint: Checkpoint) -> bool:
        """Whether the module's tensors are the format's."""
        return any(f"{module.name}.{name}" in checkpoint.tensors for name in cls.tensor_names)

    def converts(self, module: Module) -> bool:
        """Whether a dummy checkpoint has the module in the format."""
        return module.kind == "linear"

    @classmethod
    def _read(cls, checkpoint: Checkpoint, settings: Settings) -> Self | None:
        stated, own = stated_quantization(checkpoint), cls.weight_format
        if (method := stated.get("quant_method")) and not own.goes_by(method):
            return None
        apart = checkpoint.read_json(cls.filename) if cls.filename else None
        if not method and apart is not None:
            method = apart.get("quant_method") or own.name
        elif not method and (stated or checkpoint.is_dummy):
            method = settings.core.quantization
        if not own.goes_by(method):
            return None
        entries = [*(apart or {}).items(), *stated.items()]
        try:
            return cls.model_validate(
                {cls.spellings.get(key, key): each for key, each in entries if each is not None}
            )
        except ValidationError as error:
            raise UnsupportedError(
                f"{checkpoint.name} is in a variant of {own.name} that is not supported. "
                f"{explain(error, depth=_DEEPEST_ENTRY)} {cls.way_out}"
            ) from None
