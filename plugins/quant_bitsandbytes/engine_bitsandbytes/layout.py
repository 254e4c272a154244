"""How these weights lie in memory, on every device: `weight = table[code] * scale`.

- `codes`: int32 `[rows, columns / 8]`. Four words hold a *run* of 32 columns, and byte `j` of word `i` holds
  columns `8 * j + 2 * i` and the next, the first in its high half. So a word has all that one lane of a
  tensor core needs of the run, and each byte gives one of its operands.
- `scales`: float32 `[rows, columns / span]`.

bitsandbytes' own blocks run on from row to row, and their scales may be quantized in turn. Here each row has
its scales to itself and in full, so that rows can be cut apart and joined.
"""

from dataclasses import dataclass

from engine_bitsandbytes.tables import QuantType

RUN = 32
WIDEST_SPAN = 64
TENSOR_NAMES = ("codes", "scales")


@dataclass(frozen=True)
class Layout:
    quant_type: QuantType
    rows: int
    columns: int
    span: int
    """The columns that share a scale: one run or two."""
