"""The entries of an AutoRound checkpoint's config, and the rules by which modules differ from it."""

import itertools
import re
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from engine.plugin import Format, Module, QuantizationConfig, traits
from engine.plugin.options import AnyCase
from engine.plugin.quantization import GroupSize, Unset, compile_pattern, names_of

AUTOROUND = Format(
    name="autoround",
    aliases=("auto-round", "auto_round", "inc", "intel/auto-round"),
    traits=traits.TUNED,
)
_PACKINGS = {
    "auto": "auto_round:auto_gptq",
    "auto_round:awq": "auto_round:auto_awq",
    "auto_round:gptq": "auto_round:auto_gptq",
    "auto_round:gptqmodel": "auto_round",
}
_DENSE_BITS = 16
# Rules are regular expressions, but most are names, and there may be one for each expert.
_PLAIN_NAME = re.compile(r"[\w.]+")


def _respell_packing(name: object) -> object:
    # Old files add the kernel that they were meant for.
    name = str(name).lower().removesuffix(":exllamav2")
    return _PACKINGS.get(name, name)


def _list_blocks(blocks: object) -> object:
    if isinstance(blocks, list):
        return [name for each in blocks for name in (each if isinstance(each, list) else [each])]
    return [name.strip() for name in blocks.split(",")] if isinstance(blocks, str) else blocks


def _read_rule(rule: object) -> object:
    if not isinstance(rule, dict):
        return rule
    is_dense = isinstance(bits := rule.get("bits"), int) and bits >= _DENSE_BITS
    return None if is_dense else {name: value for name, value in rule.items() if value is not None}


class Precision(BaseModel):
    """What may differ from one module to the next."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    bits: Literal[2, 3, 4, 8] = 4
    group_size: GroupSize = 128
    sym: bool = True
    data_type: Annotated[str, AnyCase] = "int"
    act_bits: int = Field(default=_DENSE_BITS, ge=_DENSE_BITS)
    """With fewer, the weights are packed in another way."""
    rotation_config: Unset = None

    @field_validator("data_type")
    @classmethod
    def _require_integers(cls, data_type: str) -> str:
        if "int" not in data_type or "mx" in data_type:
            raise ValueError("should be 'int'")
        return data_type


class AutoRoundConfig(Precision, QuantizationConfig):
    weight_format = AUTOROUND
    tensor_names = ("qweight", "qzeros", "scales", "g_idx")
    filename = "quantization_config.json"
    spellings: ClassVar = {"to_quant_block_names": "block_name_to_quantize"}
    way_out = "Use an export with integer weights and 16-bit activations, such as the W4A16 scheme's."

    packing_format: Annotated[
        Literal["auto_round", "auto_round:auto_awq", "auto_round:auto_gptq"],
        BeforeValidator(_respell_packing),
    ] = "auto_round:auto_gptq"
    block_name_to_quantize: Annotated[tuple[str, ...], BeforeValidator(_list_blocks)] = ()
    extra_config: dict[str, Annotated[Precision | None, BeforeValidator(_read_rule)]] = Field(
        default_factory=dict
    )
    """What each rule changes, or None if it leaves its modules dense."""
    spinquant_config: Unset = None

    @model_validator(mode="before")
    @classmethod
    def _fall_back_on_backend(cls, entries: dict[str, Any]) -> dict[str, Any]:
        # Old files name their packing there. In new ones it is a kernel's name, or "auto".
        return {"packing_format": entries.get("backend", "auto")} | entries

    @field_validator("extra_config")
    @classmethod
    def _check_patterns(cls, rules: dict[str, Precision | None]) -> dict[str, Precision | None]:
        for rule in itertools.filterfalse(_PLAIN_NAME.fullmatch, rules):
            compile_pattern(rule)
        return rules

    @model_validator(mode="after")
    def _check_awq_bits(self) -> Self:
        if self.is_awq and (others := {each.bits for each in self._precisions} - {4}):
            raise ValueError(f"bits: should be 4 with {self.packing_format} (got {min(others)})")
        return self

    @property
    def is_awq(self) -> bool:
        return self.packing_format == "auto_round:auto_awq"

    def converts(self, module: Module) -> bool:
        if (rule := self._rule_for(module)) is not None:
            return module.kind in ("linear", "head") and self.extra_config[rule] is not None
        blocks = tuple(f"{block}." for block in self.block_name_to_quantize) or ""
        return module.kind == "linear" and any(name.startswith(blocks) for name in names_of(module))

    def precisions_for(self, module: Module) -> list[Precision]:
        """The one that the rules give it, and then all others: they may know it by a name that we do not."""
        rule = self._rule_for(module)
        named = None if rule is None else self.extra_config[rule]
        return [self._amended(named), *self._precisions] if named else self._precisions

    def _amended(self, changes: Precision | None) -> Precision:
        own = {name: getattr(self, name) for name in Precision.model_fields}
        return Precision.model_construct(**own | (changes.model_dump(exclude_unset=True) if changes else {}))

    def _rule_for(self, module: Module) -> str | None:
        if not self.extra_config:
            return None
        names, parts = names_of(module), module.name.split(".")
        found = itertools.chain(
            (name for name in names if name in self.extra_config),
            (rule for rule, pattern in self._patterns if any(map(pattern.search, names))),
            (
                run
                for start, stop in itertools.combinations(range(len(parts) + 1), 2)
                if (run := ".".join(parts[start:stop])) in self.extra_config
            ),
        )
        return next(found, None)

    @cached_property
    def _precisions(self) -> list[Precision]:
        return list(dict.fromkeys(map(self._amended, [None, *self.extra_config.values()])))

    @cached_property
    def _patterns(self) -> list[tuple[str, re.Pattern[str]]]:
        return [
            (rule, compile_pattern(rule)) for rule in self.extra_config if not _PLAIN_NAME.fullmatch(rule)
        ]
