"""GPTQ's tensors. The toolkit reads them, since other quantizers write the same."""

from engine.plugin import Checkpoint, Module
from engine.plugin.qweights import ColumnPackedSpec
from engine_gptq.config import GPTQ, GptqConfig


class GptqSpec(ColumnPackedSpec):
    format = GPTQ
    zeros_entry, zeros_values = "checkpoint_format", ("gptq", "gptq_v2")

    def __init__(self, module: Module, checkpoint: Checkpoint, config: GptqConfig) -> None:
        precision = config.precision_of(module)
        super().__init__(
            module,
            checkpoint,
            bits=precision.bits,
            group_size=precision.group_size,
            has_lowered_zeros=config.checkpoint_format == "gptq",
            is_symmetric=precision.sym,
            is_shuffled=precision.desc_act,
        )
