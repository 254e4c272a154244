"""What a checkpoint says about its format, read once and checked."""

from typing import Annotated, Any, ClassVar, Self, cast
from weakref import WeakKeyDictionary

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

from engine.errors import UnsupportedError
from engine.plugin.capabilities import Format
from engine.plugin.checkpoint import Checkpoint
from engine.plugin.options import explain
from engine.plugin.settings import Settings
from engine.plugin.weights import Module

_known: WeakKeyDictionary[Checkpoint, dict[type, object]] = WeakKeyDictionary()


def _check_group_size(size: int) -> int:
    if size < 1 and size != -1:
        raise ValueError("should be positive, or -1 for one group")
    return size


GroupSize = Annotated[int, AfterValidator(_check_group_size)]


def stated_quantization(checkpoint: Checkpoint) -> dict[str, Any]:
    """The `quantization_config` of its config."""
    stated = getattr(checkpoint.config, "quantization_config", None)
    return stated if isinstance(stated, dict) else {}


class QuantizationConfig(BaseModel):
    """Subclass this with a field for each entry that matters. A value that does not fit is refused by name.

    The defaults describe the format's dummy weights.
    """

    model_config = ConfigDict(frozen=True, defer_build=True)

    weight_format: ClassVar[Format]
    tensor_names: ClassVar[tuple[str, ...]]
    """A module that has any of these tensors is in the format."""
    filename: ClassVar[str | None] = None
    """Holds the entries if config.json names no format."""

    @classmethod
    def for_module(cls, module: Module, checkpoint: Checkpoint, settings: Settings) -> Self | None:
        """The config, if the module is in the format. Its tensors decide, as skip lists cannot be trusted."""
        if f"{module.name}.weight" in checkpoint.tensors:
            return None
        known = _known.setdefault(checkpoint, {})
        if cls not in known:
            known[cls] = cls._read(checkpoint, settings)
        if (config := cast(Self | None, known[cls])) is None:
            return None
        if checkpoint.is_dummy:
            return config if config.converts(module) else None
        return (
            config
            if any(f"{module.name}.{name}" in checkpoint.tensors for name in cls.tensor_names)
            else None
        )

    def converts(self, module: Module) -> bool:
        """Whether a dummy checkpoint has the module in the format."""
        return module.kind == "linear"

    @classmethod
    def _read(cls, checkpoint: Checkpoint, settings: Settings) -> Self | None:
        entries, own = stated_quantization(checkpoint), cls.weight_format
        if not (method := entries.get("quant_method")):
            if cls.filename and (apart := checkpoint.read_json(cls.filename)) is not None:
                entries, method = apart | entries, apart.get("quant_method") or own.name
            elif checkpoint.is_dummy:
                method = settings.core.quantization
        if not own.goes_by(method):
            return None
        try:
            return cls.model_validate({name: value for name, value in entries.items() if value is not None})
        except ValidationError as error:
            raise UnsupportedError(
                f"{checkpoint.name} is in a variant of {own.name} that is not supported. {explain(error)} "
                "Use another export of the model."
            ) from None
