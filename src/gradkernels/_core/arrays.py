"""Describing and allocating NumPy arrays and torch tensors alike, without importing torch."""

import ctypes
import functools
import math
import mmap
from collections.abc import Callable
from types import SimpleNamespace
from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np

from gradkernels._core import hifloat8
from gradkernels._core.arguments import Integers, Shape, integers
from gradkernels._core.caching import KEPT_CALLS, remembered
from gradkernels._core.dtypes import FLOAT_TYPES, DType
from gradkernels._core.errors import InvalidArgumentError, invalid, named
from gradkernels._core.optional import is_tensor, loaded_torch

Array: TypeAlias = Any
"""A NumPy array or a torch tensor; torch is optional, so its type cannot be named."""

ArrayOrShape: TypeAlias = Annotated[Array | Integers, "only its shape is read"]

NumpyArray: TypeAlias = np.ndarray[Any, Any]

CACHE_LINE = 64
_HUGE_PAGE = 2 << 20
_LARGEST_MODEL = 2 << 10
"""The most bytes of a tensor that is kept only for `empty_like`, the cheapest way to allocate."""
_NOTHING: Any = ctypes.c_char * 0


class Form(NamedTuple):
    """Everything about an array but its address and contents."""

    shape: Shape
    strides: Shape
    """The distance in bytes between neighbours along each axis."""
    dtype: DType
    device: str | None
    """torch's name for the device; None for a NumPy array."""
    aligned: bool = True
    swapped: bool = False
    """Whether its byte order is not the machine's."""

    @property
    def nbytes(self) -> int:
        """The bytes that its elements take, without any gaps."""
        return math.prod(self.shape) * self.dtype.size


class Operand:
    """A caller's array and its form."""

    __slots__ = ("array", "form")

    def __init__(self, array: Array, form: Form) -> None:
        self.array = array
        self.form = form

    def address(self, name: str) -> int:
        """The address of the first element. `name` is the argument's, for the error."""
        if self.form.device is None:
            return int(self.array.ctypes.data)
        try:
            address: int = self.array.data_ptr()
            backed = self.array.untyped_storage().nbytes() > 0
        except (RuntimeError, NotImplementedError):
            address, backed = 0, False
        if not (address and backed) and 0 not in self.form.shape:
            message = f"{named(name)} must have memory of its own, got a tensor without"
            raise InvalidArgumentError(message)
        return address


def conversion_advice(device: str | None) -> str:
    """Advice on converting to float32, for a tensor or (if `device` is None) a NumPy array."""
    return f"convert it with {'.float()' if device else '.astype(np.float32)'}"


BFLOAT16_ADVICE = (
    "bfloat16 loads from a .npy file as this, and .view(ml_dtypes.bfloat16) restores it"
)
"""Advice for an array of NumPy's type void16."""


def _element_type(name: str, label: str, device: str | None, encoded: bool, indices: bool) -> DType:
    if indices:
        if label != DType.INT64.label:
            raise invalid(name, "hifloat8" if encoded else label, "be int64")
        return DType.INT64
    dtype = DType.HIFLOAT8 if encoded else FLOAT_TYPES.get(label)
    if dtype is None:
        advice = BFLOAT16_ADVICE if label == "void16" else conversion_advice(device)
        raise invalid(name, label, "be float32, float16 or bfloat16", advice)
    return dtype


@functools.lru_cache(maxsize=KEPT_CALLS)
def _array_form(
    name: str, shape: Shape, strides: Shape, dtype: np.dtype[Any], aligned: bool, *kind: bool
) -> Form:
    element = _element_type(name, dtype.name, None, *kind)
    return Form(shape, strides, element, None, aligned, not dtype.isnative)


@remembered
def _tensor_form(
    name: str, shape: Shape, steps: Shape, dtype: Any, device: str, *kind: bool
) -> Form:
    element = _element_type(name, str(dtype).removeprefix("torch."), device, *kind)
    return Form(tuple(shape), tuple([step * element.size for step in steps]), element, device)


def operand(name: str, value: Any, holds_indices: bool = False) -> Operand:
    """Describe the array passed as argument `name`, which is of floats or else of int64."""
    encoded = type(value) is hifloat8.Array
    array = value._bits if encoded else value
    if isinstance(array, np.ndarray):
        if type(array) is not np.ndarray and hasattr(array, "mask"):
            raise invalid(name, type(array).__name__, "be an array without a mask")
        described = array.shape, array.strides, array.dtype, array.flags.aligned
        return Operand(array, _array_form(name, *described, encoded, holds_indices))
    if not is_tensor(array):
        raise invalid(name, type(value).__name__, "be a NumPy array or a torch tensor")
    if array.layout is not loaded_torch().strided or array.is_nested:
        raise invalid(name, array.layout, "be a strided tensor, neither sparse nor nested")
    if array.is_neg():
        message = f"{named(name)} must not be a lazily negated view: use resolve_neg()"
        raise InvalidArgumentError(message)
    device = "cpu" if array.is_cpu else str(array.device)
    form = _tensor_form(
        name, array.shape, array.stride(), array.dtype, device, encoded, holds_indices
    )
    return Operand(array, form)


def encodable_operand(name: str, value: Any) -> Operand:
    """Describe an argument that may be HiFloat8, and so may have been given as bare codes."""
    try:
        return operand(name, value)
    except InvalidArgumentError:
        if str(getattr(value, "dtype", "")) not in ("uint8", "torch.uint8"):
            raise
    advice = "if it holds HiFloat8 codes, wrap it with hifloat8.from_bits"
    raise invalid(name, "uint8", "be float32, float16, bfloat16 or HiFloat8", advice)


def optional_operand(name: str, value: Any) -> Operand | None:
    """Describe an argument that may be None."""
    return None if value is None else operand(name, value)


def operand_or_shape(name: str, value: Any, ranks: Shape) -> tuple[Operand | None, Shape]:
    """Describe an argument that is a forward pass's input, or just the shape of that input."""
    if isinstance(value, (tuple, list)) or getattr(value, "ndim", None) == 1:
        return None, integers(name, value, ranks, 0)
    given = operand(name, value)
    return given, given.form.shape


def address_of(array: NumpyArray) -> int:
    """The address of some writable bytes. `ctypes.data` takes four times as long."""
    return ctypes.addressof(_NOTHING.from_buffer(array))


def empty_bytes(size: int) -> NumpyArray:
    """Uninitialised bytes that start on a cache line."""
    block = np.empty(size + CACHE_LINE, np.uint8)
    start = -address_of(block) % CACHE_LINE
    return block[start : start + size]


class Allocator:
    """Makes uninitialised dense arrays of one form."""

    def __init__(self, form: Form) -> None:
        self.form = form
        self.bytes = form.nbytes
        if form.device is None:
            self._dtype = form.dtype.numpy
        else:
            self._dtype, self._empty = form.dtype.torch, loaded_torch().empty_strided
            self._steps = [stride // form.dtype.size for stride in form.strides]

    def __call__(self) -> tuple[Array, int]:
        """A new array and its address."""
        shape, strides, _, device, _, _ = self.form
        if device is not None:
            tensor = self._empty(shape, self._steps, dtype=self._dtype, device=device)
            if not (address := tensor.data_ptr()) and self.bytes:
                raise RuntimeError("the kernels cannot run in a mode whose tensors have no memory")
            if self.bytes >= 2 * _HUGE_PAGE and device == "cpu":
                prefer_huge_pages(address, self.bytes)
            return tensor, address
        block = np.empty(self.bytes + CACHE_LINE, np.uint8)
        address = address_of(block)
        start = -address % CACHE_LINE
        return np.ndarray(shape, self._dtype, block, start, strides), address + start

    def array(self) -> Array:
        """A new array."""
        return self()[0]

    def maker(self) -> Callable[[], Array]:
        """The cheapest function that gives a new array. For a small tensor it runs no Python."""
        if self.form.device is None or self.bytes >= 2 * _HUGE_PAGE:
            return self.array
        if self.bytes <= _LARGEST_MODEL:
            return functools.partial(loaded_torch().empty_like, self.array())
        device = loaded_torch().device(self.form.device)
        return functools.partial(
            self._empty, self.form.shape, self._steps, dtype=self._dtype, device=device
        )

    def on(self, storage: Any) -> Array:
        """A tensor of this form in one of torch's storages on the CPU."""
        blank = self._empty((0,), (1,), dtype=self._dtype, device="cpu")
        return blank.set_(storage, 0, self.form.shape, self._steps)


@functools.cache
def _madvise() -> Any:
    return ctypes.CDLL(None).madvise if hasattr(mmap, "MADV_HUGEPAGE") else None


def prefer_huge_pages(address: int, size: int) -> None:
    """Do for torch's memory what NumPy does for its own: small pages fault in far more slowly."""
    if advise := _madvise():
        skip = -address % mmap.PAGESIZE
        advise(ctypes.c_void_p(address + skip), ctypes.c_size_t(size - skip), mmap.MADV_HUGEPAGE)


def raw_view(address: int, form: Form) -> NumpyArray:
    """The CPU memory at `address` as unsigned integers. The view does not keep it alive."""
    dtype = np.dtype(f"u{form.dtype.size}")
    interface = {
        "version": 3,
        "data": (address, False),
        "shape": form.shape,
        "strides": form.strides,
        "typestr": (dtype.newbyteorder() if form.swapped else dtype).str,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
