"""GGUF's grid types on a CPU."""

from engine_gguf.cpu_products import Products
from engine_gguf.grids.cpu.binding import make_decoder
from engine_gguf.grids.cpu.decoders import COLUMN_ORDERS, RoundedDecoder

_products = Products(make_decoder, RoundedDecoder, COLUMN_ORDERS)
linear, grouped_linear, lookup = _products.linear, _products.grouped_linear, _products.lookup
