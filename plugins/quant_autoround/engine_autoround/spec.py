"""AutoRound packs as GPTQ does, in either version, or as AWQ does."""

from engine.plugin import Checkpoint, Module
from engine.plugin.integers import IntSpec, count_groups, count_words
from engine.plugin.qweights import ColumnPackedSpec, RowPackedSpec
from engine_autoround.config import AUTOROUND, AutoRoundConfig, Precision


class AsAwqSpec(RowPackedSpec):
    format = AUTOROUND


class AsGptqSpec(ColumnPackedSpec):
    format = AUTOROUND
    zeros_entry, zeros_values = "packing_format", ("auto_round:auto_gptq", "auto_round")


def claim(module: Module, checkpoint: Checkpoint, config: AutoRoundConfig) -> IntSpec:
    def fits(precision: Precision) -> bool:
        stored = checkpoint.tensors.get(f"{module.name}.qzeros")
        groups = count_groups(module.columns, precision.group_size)
        return not stored or stored.shape == (groups, count_words(module.rows, precision.bits))

    precisions = config.precisions_for(module)
    precision = next(filter(fits, precisions), precisions[0])
    if config.is_awq:
        return AsAwqSpec(module, checkpoint, group_size=precision.group_size)
    return AsGptqSpec(
        module,
        checkpoint,
        bits=precision.bits,
        group_size=precision.group_size,
        has_lowered_zeros=config.packing_format == AsGptqSpec.zeros_values[0],
        is_symmetric=precision.sym,
    )
