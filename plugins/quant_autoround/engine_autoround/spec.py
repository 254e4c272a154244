"""AutoRound packs as GPTQ does, in either version, or as AWQ does."""

from engine.plugin import Checkpoint, Module
from engine.plugin.bit_fields import count_words
from engine.plugin.integers import IntSpec, count_groups
from engine.plugin.qweights import GptqLayoutSpec, find_awq_gemm
from engine_autoround.config import AUTOROUND, AutoRoundConfig, Precision


class AsAwqSpec(IntSpec):
    format = AUTOROUND


class AsGptqSpec(GptqLayoutSpec):
    format = AUTOROUND
    version_entry, version_names = "packing_format", ("auto_round:auto_gptq", "auto_round")


def claim(module: Module, checkpoint: Checkpoint, config: AutoRoundConfig) -> IntSpec:
    def fits(precision: Precision) -> bool:
        stored = checkpoint.tensors.get(f"{module.name}.qzeros")
        groups = count_groups(module.columns, precision.group_size)
        return not stored or stored.shape == (groups, count_words(module.rows, precision.bits))

    precisions = config.precisions_for(module)
    precision = next(filter(fits, precisions), precisions[0])
    if config.is_awq:
        return AsAwqSpec(module, checkpoint, find_awq_gemm(module, checkpoint, precision.group_size))
    return AsGptqSpec(
        module,
        checkpoint,
        bits=precision.bits,
        group_size=precision.group_size,
        is_v1=config.packing_format == AsGptqSpec.version_names[0],
        is_symmetric=precision.sym,
    )
