"""The entries of an FP8 checkpoint's config, as transformers, vLLM, FBGEMM and ModelOpt spell them."""

import re
from fnmatch import translate
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import PositiveInt, model_validator

from engine.plugin import Checkpoint, Format, Module, QuantizationConfig, traits
from engine.plugin.options import AnyCase
from engine.plugin.quantization import names_of

FP8 = Format(
    name="fp8",
    aliases=("fbgemm_fp8", "modelopt"),
    traits=traits.TUNED,
)


class Fp8Config(QuantizationConfig):
    weight_format = FP8
    tensor_names = ("weight_scale", "weight_scale_inv")
    filename = "hf_quant_config.json"
    spellings: ClassVar = dict.fromkeys(
        ("ignored_layers", "exclude_modules", "ignore"), "modules_to_not_convert"
    )

    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None
    activation_scheme: Annotated[Literal["dynamic", "static"], AnyCase] = "dynamic"
    """Activations keep their precision under either."""
    fmt: Annotated[Literal["e4m3", "e4m3fn", "float8_e4m3fn"], AnyCase] = "e4m3"
    expert_dtype: Annotated[Literal["fp8"], AnyCase] = "fp8"
    quant_algo: Annotated[Literal["fp8", "fp8_per_channel_per_token", "fp8_pb_wo"], AnyCase] = "fp8"
    modules_to_not_convert: tuple[str, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _lift_nested(cls, entries: dict[str, Any]) -> dict[str, Any]:
        """ModelOpt's own file has the entries one level down."""
        nested = entries.get("quantization")
        if not isinstance(nested, dict):
            return entries
        lifted = {cls.spellings.get(key, str(key)): each for key, each in nested.items() if each is not None}
        return lifted | entries

    @classmethod
    def holds(cls, module: Module, checkpoint: Checkpoint) -> bool:
        """Merged experts have no scales under their own names."""
        from engine.plugin.fp8 import is_fp8

        return is_fp8(module, checkpoint) or super().holds(module, checkpoint)

    def converts(self, module: Module) -> bool:
        return module.kind == "linear" and not any(
            self._left_dense.match(f".{name}.") for name in names_of(module)
        )

    @cached_property
    def _left_dense(self) -> re.Pattern[str]:
        """An entry is some whole parts of a name, perhaps with wildcards. There may be hundreds."""
        return re.compile("|".join(translate(f"*.{entry}.*") for entry in self.modules_to_not_convert) or "$")
