"""How a weight format plugs into the matmul kernels: a named tuple whose methods Numba compiles."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Annotated, Any, TypeAlias, get_type_hints

from numba import types
from numba.extending import models, overload_method, register_model

from engine.kernels.cpu.codegen import OPTIONS, NumbaType

Constant: TypeAlias = Annotated[int, "constant"]
"""A decoder's field that is compiled in: each value costs a compilation, and may be a number of lanes."""

Decoder: TypeAlias = Annotated[Any, "decoder"]
"""A `NamedTuple` that reads a stack of matrices, for `decoded_linear` and its like.

Its fields are annotated as `int`, `float`, `Constant` or a pointer alias, and Python fills pointers with the
`address` of a tensor. Its methods are undecorated Numba code, which may call any `routine` or `inlined`
function. They are cached on disk until a source file changes, in the class's folder or in this one.

`decode(self, out: Floats, slot: int, row: int, first: int, count: int)` writes up to `CHUNK` weights of
one row, from column `first` on. That is a multiple of 256, and `out` has room up to the next one. Rows come
in order, so it pays to prefetch the same columns `ROWS_AHEAD` further on. The slot is 0 where there is one
matrix. With this method alone, nothing is rounded and a token's result does not depend on its batch.

`multiply(self, panel: Panel)` is optional, and replaces the toolkit's product. It may hand some panels back
to `multiply_decoded`, say those with many tokens. Otherwise the toolkit only ever copies rows of `x`, so they
may hold anything, such as what `round_activations` gives for `multiply_rounded` or `multiply_coarse`.
"""


class DecoderType(types.NamedTuple):  # type: ignore[misc]
    def __init__(self, fields: list[NumbaType], decoder: type) -> None:
        super().__init__(fields, decoder)
        # Symbols are named after types, and two plugins may choose one name.
        self.name: str = f"{decoder.__module__}.{self.name}"


register_model(DecoderType)(models.TupleModel)


def decoder_method(*, inline: bool = False, optional: bool = False) -> Callable[[Callable[..., Any]], None]:
    """Declares a method that compiled code calls on decoders. If it is optional, this is its default."""

    options = OPTIONS | {"forceinline": inline}

    def declare(stub: Callable[..., Any]) -> None:
        @overload_method(DecoderType, stub.__name__, strict=False, jit_options=options)
        @wraps(stub)  # Numba takes the parameters from it
        def find(decoder: NumbaType, *arguments: NumbaType) -> Any:
            return getattr(decoder.instance_class, stub.__name__, stub if optional else None)

    return declare


def constants_of(decoder: Decoder) -> tuple[int, ...]:
    kind: type = type(decoder)
    return tuple([decoder[index] for index in _constant_fields(kind)])


def field_annotations(annotation: Any) -> list[Any]:
    """Those of a named tuple; none for anything else."""
    is_tuple = isinstance(annotation, type) and issubclass(annotation, tuple)
    return list(get_type_hints(annotation, include_extras=True).values()) if is_tuple else []


@cache
def _constant_fields(kind: type) -> list[int]:
    return [index for index, field in enumerate(field_annotations(kind)) if field == Constant]
