"""Compiles kernels to C functions, caches them on disk, and runs them on torch's own threads.

Sharing torch's pool means one thread setting and no second pool that spins while torch's works. Passing plain
numbers means one compilation per dtype and decoder, whatever the arguments of a later call look like.
"""

import ctypes
import hashlib
import inspect
import struct
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numba
import torch
from numba import types
from numba.extending import intrinsic

from engine.kernels.cpu.codegen import I64, Builder, Lowering, NumbaType, Value, routine
from engine.kernels.cpu.decoders import Constant, Decoder, DecoderType, constants_of, field_annotations
from engine.kernels.cpu.pointers import PointerType
from engine.kernels.cpu.target import CACHE_LINE
from engine.kernels.cpu.workers import REJECTED

__all__ = ["Kernel"]

_STORED = {
    getattr(torch, name): name for name in ("float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2")
}
# A launch's frame has 8-byte slots: the workers' counters, where their scratch is, then the arguments.
_SCRATCH, _SCRATCH_STRIDE, _FIRST_ARGUMENT = range(REJECTED + 1, REJECTED + 4)
FRAME_SLOTS = 64
# A recorded launch is its frame, then the kernel's entry and the number of workers.
ENTRY, WORKERS, LAUNCH_SLOTS = range(FRAME_SLOTS, FRAME_SLOTS + 3)
_LINE_FLOATS = CACHE_LINE // 4


def _find_parallel_for() -> Any:
    """`at::parallel_for`, from torch's stable C interface."""
    folder = Path(torch.__file__).parent / "lib"
    libraries = [path for path in folder.glob("*torch_cpu.*") if path.suffix in (".so", ".dylib", ".dll")]
    function = ctypes.CDLL(str(libraries[0]) if libraries else torch._C.__file__).torch_parallel_for
    function.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2
    return function


parallel_for = _find_parallel_for()


class Workspace:
    """A thread's frame and scratch."""

    def __init__(self) -> None:
        self.frame = (ctypes.c_int64 * FRAME_SLOTS)()
        self.reserve(0)

    def reserve(self, floats: int) -> None:
        self.scratch = torch.empty(floats, dtype=torch.float32, device="cpu")
        self.capacity, self.address = floats, self.scratch.data_ptr()

    def launch(self, entry: int, workers: int) -> None:
        if parallel_for(0, workers, 1, entry, self.frame):
            raise RuntimeError("torch could not run a kernel on its threads")
        if self.frame[REJECTED]:
            raise IndexError(
                "a token, the token layout, a block table or an expert's slot points outside its tensors"
            )


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.workspace = Workspace()


class _Variant(NamedTuple):
    """One compilation of a kernel."""

    entry: int
    pack: Callable[..., None]
    code: object  # keeps the entry alive


_per_thread = _PerThread()
_bodies: dict[str, tuple[Any, tuple[NumbaType, ...]]] = {}  # with their parameters' types, by cache key


@contextmanager
def launching_in(workspace: Workspace) -> Iterator[None]:
    usual, _per_thread.workspace = _per_thread.workspace, workspace
    try:
        yield
    finally:
        _per_thread.workspace = usual


class Kernel:
    """Decorates a function that each of a launch's threads runs once.

    After the `Worker`, its parameters are annotated as `int`, `float` (which arrives as float32), a pointer
    alias, or a named tuple of those. A launch gives them flat, with addresses for pointers. The last one may
    be a `Decoder`, which a launch gives by keyword.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function, self._body = function, routine(function)
        self._variants: dict[object, _Variant] = {}

    def __call__(
        self,
        workers: int,
        *arguments: float,
        decoder: Decoder = (),
        stored: torch.dtype = torch.float32,
        scratch: int = 0,
        shared_scratch: int = 0,
    ) -> None:
        """Run to the end, without the GIL. Scratch sizes are in floats."""
        choice = (stored, type(decoder), constants_of(decoder)) if decoder else stored
        variant = self._variants.get(choice)
        entry, pack, _ = variant or self._variants.setdefault(choice, self._compile(stored, decoder))
        workspace = _per_thread.workspace
        if scratch or shared_scratch:
            scratch += -scratch % _LINE_FLOATS
            if workers * scratch + shared_scratch > workspace.capacity:
                workspace.reserve(workers * scratch + shared_scratch)
        shared_address = workspace.address + 4 * workers * scratch
        pack(workspace.frame, 0, 0, 0, 0, shared_address, scratch, *arguments, *decoder)
        workspace.launch(entry, workers)

    def _compile(self, stored: torch.dtype, decoder: Decoder) -> _Variant:
        if stored not in _STORED:
            raise ValueError(f"CPU kernels read {', '.join(_STORED.values())}, not {stored}")
        parameters = inspect.signature(self._function).parameters.values()
        kinds = tuple(_numba_type(each.annotation, _STORED[stored], decoder) for each in parameters)
        sources: list[Any] = [self._function, type(decoder)] if decoder else [self._function]
        labels = [f"{source.__module__}.{source.__name__}" for source in sources]
        name = ".".join(map(str, [*labels, _STORED[stored], *constants_of(decoder)]))
        key = name + "".join(_digest(Path(inspect.getfile(source)).parent) for source in [Kernel, *sources])
        _bodies[key] = self._body, kinds

        # Numba's cache watches this file alone, and the closure, which brings in the other sources.
        def entry(first_worker: int, end: int, frame: int) -> None:
            _run(key, first_worker, frame)

        # A cache file each, or processes that compile different kernels at once could swap them.
        entry.__qualname__ = name.replace(f"{__package__}.", "").replace(".", "_")
        signature = types.void(types.int64, types.int64, types.voidptr)
        try:
            compiled = numba.cfunc(signature, cache=True)(entry)
        except (RuntimeError, OSError):  # nowhere to keep a cache
            compiled = numba.cfunc(signature)(entry)
        codes = "".join("d" if leaf == types.float32 else "q" for leaf in _leaves(kinds[1:]))
        return _Variant(compiled.address, struct.Struct("q" * _FIRST_ARGUMENT + codes).pack_into, compiled)


@cache
def _digest(folder: Path) -> str:
    sources = b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")))
    return hashlib.sha256(sources).hexdigest()[:16]


def _leaves(kinds: Iterable[NumbaType]) -> Iterator[NumbaType]:
    for kind in kinds:
        yield from _leaves(kind) if isinstance(kind, types.BaseTuple) else [kind]


def _numba_type(annotation: Any, stored: str, decoder: Decoder = ()) -> NumbaType:
    if annotation == Decoder:
        kinds = [
            types.literal(value) if field == Constant else _numba_type(field, stored)
            for field, value in zip(field_annotations(type(decoder)), decoder, strict=True)
        ]
        return DecoderType(kinds, type(decoder))
    if fields := field_annotations(annotation):
        return types.BaseTuple.from_types([_numba_type(field, stored) for field in fields], annotation)
    if annotation in (int, float):
        return types.int64 if annotation is int else types.float32
    element = get_args(annotation)[1]
    return PointerType(stored if element == "stored" else element)


def _unpack(context: Any, builder: Builder, kind: NumbaType, slots: Iterator[Value]) -> Value:
    if isinstance(kind, types.BaseTuple):
        return context.make_tuple(builder, kind, [_unpack(context, builder, field, slots) for field in kind])
    slot, wanted = next(slots), context.get_value_type(kind)
    if kind == types.float32:
        return builder.fptrunc(builder.bitcast(slot, context.get_value_type(types.float64)), wanted)
    return builder.inttoptr(slot, wanted) if isinstance(kind, PointerType) else slot


@intrinsic(prefer_literal=True)
def _run(typing: Any, key: NumbaType, worker: NumbaType, frame: NumbaType) -> Lowering:
    """Call a kernel's body with the arguments in a frame."""
    if not isinstance(key, types.StringLiteral):
        return None
    function, kinds = _bodies[key.literal_value]
    body = typing.resolve_value_type(function)
    body_signature = body.get_call_type(typing, kinds, {})

    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> None:
        _, index, address = arguments
        first_slot = builder.bitcast(address, I64.as_pointer())
        count = _FIRST_ARGUMENT + len(list(_leaves(kinds[1:])))
        slots = [builder.load(builder.gep(first_slot, [I64(slot)])) for slot in range(_SCRATCH, count)]
        shared, stride, *given = slots
        # The workers' own scratch lies below the shared one.
        own = builder.sub(shared, builder.mul(builder.add(index, I64(1)), builder.mul(stride, I64(4))))
        flat = iter([builder.ptrtoint(address, I64), own, shared, *given])
        values = [_unpack(context, builder, kind, flat) for kind in kinds]
        context.get_function(body, body_signature)(builder, values)

    return types.none(key, worker, frame), emit
