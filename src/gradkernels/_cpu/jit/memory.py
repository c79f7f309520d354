"""Typed pointers. Kernels differ between types only here: loads widen and stores round."""

from typing import Any

from gradkernels._core.arrays import CACHE_LINE
from gradkernels._core.dtypes import DType
from gradkernels._cpu.jit import module
from gradkernels._cpu.jit.control import branch
from gradkernels._cpu.jit.conversions import STORED_AS, narrow, widen
from gradkernels._cpu.jit.values import (
    Type,
    Value,
    Vector,
    constant,
    convert,
    emit,
    intrinsic,
    minimum,
    select,
    splat,
    traced,
    vector_lanes,
)

ADDRESS = Type("ptr")


class Pointer:
    """Memory of one element type. Offsets count elements.

    In a plan, `address` says where the memory will be (see `program.py`); in a trace it is a value.
    Where a `count` is given, only that many lanes touch memory, and a load's others are zero.
    """

    __slots__ = ("address", "dtype", "streams")

    def __init__(self, dtype: DType, address: Any, streams: bool = False) -> None:
        self.dtype = dtype
        self.address = address
        self.streams = streams
        """Whether whole, aligned vectors are stored past the caches, which saves reading them."""

    def moved(self, address: Any) -> "Pointer":
        """The same kind of memory at another address."""
        return Pointer(self.dtype, address, self.streams)

    def __add__(self, offset: int) -> "Pointer":
        return self.moved(self._at(offset))

    def __getitem__(self, offset: int) -> Any:
        """Load one element."""
        return self._read(offset, Type(STORED_AS[self.dtype]))

    def __setitem__(self, offset: int, scalar: Any) -> None:
        self.store(offset, traced(scalar))

    def load(self, offset: int, count: int | None = None, lanes: int | None = None) -> Vector:
        """Load a vector, of the target's width unless `lanes` is given."""
        stored = Type(STORED_AS[self.dtype], lanes or vector_lanes())
        if count is None:
            return self._read(offset, stored)
        if _masks_in_pairs(stored):
            return widen(_load_pairs(self + offset, stored, count), self.dtype)
        return widen(_masked_load(self._at(offset), stored, count), self.dtype)

    def store(self, offset: int, value: Vector, count: int | None = None) -> None:
        """Round `value` to the memory's type and write it."""
        stored = narrow(value, self.dtype)
        if count is None:
            alignment = min(stored.lanes * self.dtype.size, CACHE_LINE)
            can_stream = self.streams and alignment >= 16
            for streams in branch(can_stream and (self + offset).integer() % alignment == 0):
                how = f"{alignment}, !nontemporal !{{i32 1}}" if streams else 1
                module.current().write(f"store {stored}, {self._at(offset)}, align {how}")
        elif _masks_in_pairs(stored.type):
            _store_pairs(self + offset, stored, count)
        else:
            _masked_store(self._at(offset), stored, count)

    @staticmethod
    def to(dtype: DType, address: Any) -> "Pointer":
        """The memory at an address that is a traced integer."""
        return Pointer(dtype, emit(ADDRESS, f"inttoptr {address} to ptr"))

    def integer(self) -> Any:
        """The address as a traced integer."""
        return emit(Type("i64"), f"ptrtoint {self.address} to i64")

    def prefetch(self, offset: int, level: int = 1) -> None:
        """Start fetching a line into the cache of that `level`. The address need not be valid."""
        if self.streams:
            return
        read, locality, data = (constant(n, "i32") for n in (0, 4 - level, 1))
        intrinsic("prefetch.p0", None, self._at(offset), read, locality, data)

    def prefetch_store(self, offset: int) -> None:
        """Prefetch a line that will be written, on Xeons, where each store waits for its line."""
        if module.current().target.is_xeon:
            self.prefetch(offset)

    def take_ticket(self, offset: int) -> Any:
        """Atomically add one to an int64, and return what it held."""
        return self.add_atomically(offset, 1)

    def add_atomically(self, offset: int, amount: int) -> Any:
        """Add to an int64 that other threads add to as well, and return what it held."""
        return emit(Type("i64"), f"atomicrmw add {self._at(offset)}, {traced(amount)} monotonic")

    def _at(self, offset: int) -> Value:
        element = STORED_AS[self.dtype]
        return emit(ADDRESS, f"getelementptr {element}, {self.address}, {traced(offset)}")

    def _read(self, offset: int, stored: Type) -> Value:
        return widen(emit(stored, f"load {stored}, {self._at(offset)}, align 1"), self.dtype)


def on_stack(count: int, dtype: DType) -> Pointer:
    """A few uninitialised elements that last until the function being traced returns."""
    array = f"[{count} x {STORED_AS[dtype]}], align 64"
    return Pointer(dtype, Value(module.current().variable(array), ADDRESS))


def first_lanes(count: Any, lanes: int) -> Vector:
    """A mask that is true in the first `count` lanes; `count` is in [0, 2^31)."""
    limit: Value = convert(count, "i32")
    return constant(range(lanes), "i32") < limit


def _masked_load(address: Value, type: Type, count: Any) -> Value:
    mask, zeros = first_lanes(count, type.lanes), Value("zeroinitializer", type)
    name = f"masked.load.{type.suffix}.p0"
    return intrinsic(name, type, address, constant(1, "i32"), mask, zeros)


def _masked_store(address: Value, value: Value, count: Any) -> None:
    mask = first_lanes(count, value.lanes)
    name = f"masked.store.{value.type.suffix}.p0"
    intrinsic(name, None, value, address, constant(1, "i32"), mask)


def _masks_in_pairs(stored: Type) -> bool:
    """Whether to mask 16-bit lanes in pairs. AVX2 masks 32 bits only, and LLVM would branch."""
    features = module.current().target.features
    return stored.element == "i16" and "avx2" in features and "avx512bw" not in features


def _last_element(pointer: Pointer, count: Any, lanes: int) -> tuple[Value, Any]:
    """The address and lane of the last of `count` elements; a harmless address if there is none."""
    lane: Any = minimum(traced(count), lanes) - 1
    spare = on_stack(1, pointer.dtype).address
    return select(lane >= 0, (pointer + lane).address, spare), lane


def _load_pairs(pointer: Pointer, stored: Type, count: Any) -> Value:
    address, lane = _last_element(pointer, count, stored.lanes)
    pairs = _masked_load(pointer.address, Type("i32", stored.lanes // 2), count >> 1)
    last = splat(emit(Type("i16"), f"load i16, {address}"), stored.lanes)
    is_last = constant(range(stored.lanes), "i16") == convert(lane, "i16")
    return select(is_last, last, pairs.reinterpret("i16", stored.lanes))


def _store_pairs(pointer: Pointer, stored: Value, count: Any) -> None:
    address, lane = _last_element(pointer, count, stored.lanes)
    _masked_store(pointer.address, stored.reinterpret("i32", stored.lanes // 2), count >> 1)
    module.current().write(f"store {stored[lane & (stored.lanes - 1)]}, {address}")
