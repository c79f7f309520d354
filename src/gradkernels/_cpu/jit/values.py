"""Traced scalars and vectors, and arithmetic on them.

Nothing is reassociated or contracted: the only fused multiply-adds are those that `fma` asks for.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias, TypeVar, cast

from gradkernels._cpu.jit import module

T = TypeVar("T")

_FLOAT_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64}


class Type(NamedTuple):
    """An LLVM type. `lanes` is 0 for a scalar."""

    element: str
    lanes: int = 0

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element

    @property
    def is_float(self) -> bool:
        return self.element in _FLOAT_BITS

    @property
    def bits(self) -> int:
        """The width of one element in bits."""
        return _FLOAT_BITS.get(self.element) or int(self.element[1:])

    @property
    def suffix(self) -> str:
        """The type's spelling in the name of an intrinsic, such as "v8f32"."""
        return f"{f'v{self.lanes}' if self.lanes else ''}{'f' if self.is_float else 'i'}{self.bits}"


_Operator: TypeAlias = Callable[["Value", Any], "Value"]


def _operator(on_integers: str, on_floats: str = "", reflected: bool = False) -> _Operator:
    def apply(left: "Value", right: Any) -> "Value":
        a, b = unify(right, left) if reflected else unify(left, right)
        instruction = on_floats if a.type.is_float else on_integers
        result = a.type._replace(element="i1") if "cmp" in instruction else a.type
        return emit(result, f"{instruction} {a}, {b.name}")

    return apply


class Value:
    """The result of an instruction. `//`, `%` and `>>` are for integers that are not negative."""

    __slots__ = ("name", "type")

    def __init__(self, name: str, type: Type) -> None:
        self.name = name
        self.type = type

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> NoReturn:
        raise TypeError("a traced value is unknown until run time: use `when` or `select`")

    @property
    def lanes(self) -> int:
        return self.type.lanes

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", reflected=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("udiv"), _operator("udiv", reflected=True)
    __mod__, __rmod__ = _operator("urem"), _operator("urem", reflected=True)
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __xor__ = __rxor__ = _operator("xor")
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", reflected=True)
    __rshift__ = _operator("lshr")
    __lt__, __le__ = _operator("icmp slt", "fcmp olt"), _operator("icmp sle", "fcmp ole")
    __gt__, __ge__ = _operator("icmp sgt", "fcmp ogt"), _operator("icmp sge", "fcmp oge")
    __eq__ = _operator("icmp eq", "fcmp oeq")  # type: ignore[assignment]
    __ne__ = _operator("icmp ne", "fcmp une")  # type: ignore[assignment]

    def __neg__(self) -> "Value":
        return emit(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def __invert__(self) -> "Value":
        return self ^ (1 if self.type.bits == 1 else -1)

    def __abs__(self) -> "Value":
        return intrinsic(f"fabs.{self.type.suffix}", self.type, self)

    def __getitem__(self, lane: Any) -> Any:
        """One lane, as a scalar."""
        return emit(Type(self.type.element), f"extractelement {self}, {traced(lane)}")

    def reinterpret(self, element: str, lanes: int | None = None) -> "Value":
        """The same bits as another type."""
        to = Type(element, self.lanes if lanes is None else lanes)
        return emit(to, f"bitcast {self} to {to}")


Vector: TypeAlias = Value


def emit(type: Type, instruction: str) -> Value:
    """Append an instruction that has a result."""
    writing = module.current()
    name = writing.name("%v")
    writing.write(f"{name} = {instruction}")
    return Value(name, type)


def intrinsic(name: str, result: Type | None, *arguments: Value) -> Value:
    """Call `llvm.<name>`. The returned value is meaningless if there is no `result`."""
    writing = module.current()
    callee = f"{result or 'void'} @llvm.{name}"
    writing.globals[name] = f"declare {callee}({', '.join(str(a.type) for a in arguments)})"
    call = f"call {callee}({', '.join(map(str, arguments))})"
    if result is None:
        writing.write(call)
        return Value("poison", Type("i1"))
    return emit(result, call)


def _literal(number: float, element: str) -> str:
    if element not in _FLOAT_BITS:
        return str(int(number))
    if element == "float":
        (number,) = struct.unpack("f", struct.pack("f", number))
    return f"0x{struct.pack('>d', number).hex()}"


def constant(numbers: float | Sequence[float], element: str) -> Value:
    """A scalar, or a vector with the given lanes."""
    if not isinstance(numbers, Sequence):
        return Value(_literal(numbers, element), Type(element))
    lanes = ", ".join(f"{element} {_literal(number, element)}" for number in numbers)
    return Value(f"<{lanes}>", Type(element, len(numbers)))


def traced(value: Any) -> Value:
    """`value` if it is traced, else a constant: i1, i64 or float."""
    if isinstance(value, Value):
        return value
    return constant(value, {bool: "i1", int: "i64", float: "float"}[type(value)])


def vector_lanes() -> int:
    """The vector width of the kernel being traced."""
    return module.current().target.lanes


def splat(scalar: Any, lanes: int | None = None) -> Vector:
    """A vector with `scalar` in every lane."""
    value = traced(scalar)
    to = Type(value.type.element, lanes or vector_lanes())
    if not value.name.startswith("%"):
        return Value(f"splat ({value})", to)
    return shuffle(emit(to, f"insertelement {to} poison, {value}, i64 0"), None, [0] * to.lanes)


def unify(*operands: Any) -> list[Value]:
    """Give Python numbers the traced operands' type, and scalars the vectors' lanes."""
    types = [operand.type for operand in operands if isinstance(operand, Value)]
    element, lanes = max(types or [traced(operands[0]).type], key=lambda type: type.lanes)
    values = [o if isinstance(o, Value) else constant(o, element) for o in operands]
    return [splat(value, lanes) if lanes and not value.lanes else value for value in values]


def shuffle(first: Vector, second: Vector | None, picks: Sequence[int]) -> Vector:
    """The lanes `picks` of `first` followed by `second`."""
    other = second if second is not None else f"{first.type} poison"
    result = Type(first.type.element, len(picks))
    return emit(result, f"shufflevector {first}, {other}, {constant(picks, 'i32')}")


def convert(number: Any, element: str, signed: bool = True) -> Any:
    """The same number as another LLVM type: rounded if a float, truncated if an integer."""
    value = traced(number)
    source, to = value.type, Type(element, value.lanes)
    if source == to:
        return value
    if source.is_float:
        instruction = "fpext" if to.bits > source.bits else "fptrunc"
    elif to.is_float:
        instruction = "sitofp"
    else:
        instruction = "trunc" if to.bits < source.bits else "sext" if signed else "zext"
    return emit(to, f"{instruction} {value} to {to}")


def fma(a: Any, b: Any, c: Any) -> Value:
    """a * b + c, rounded once where the processor can."""
    operands = unify(a, b, c)
    return intrinsic(f"fmuladd.{operands[0].type.suffix}", operands[0].type, *operands)


def sqrt(value: Value) -> Value:
    """The correctly rounded square root."""
    return intrinsic(f"sqrt.{value.type.suffix}", value.type, value)


def select(condition: Any, if_true: T, if_false: Any) -> T:
    """A choice without a branch; lane by lane if `condition` is a vector."""
    if not isinstance(condition, Value):
        return if_true if condition else cast("T", if_false)
    a, b = unify(if_true, if_false)
    return cast("T", emit(a.type, f"select {condition}, {a}, {b}"))


def minimum(value: T, bound: Any) -> T:
    """The smaller of `value` and `bound`; `value` if either is NaN."""
    return cast("T", select(bound < value, bound, value))


def maximum(value: T, bound: Any) -> T:
    """The larger of `value` and `bound`; `value` if either is NaN."""
    return cast("T", select(bound > value, bound, value))


def in_range(index: Any, size: Any) -> Any:
    """Whether 0 <= index < size, in one comparison. `size` is not negative."""
    return _operator("icmp ult")(index, size)


def count_true(conditions: Vector) -> Any:
    """In how many lanes a comparison of vectors holds."""
    bits = convert(conditions.reinterpret(f"i{conditions.lanes}", 0), "i64", signed=False)
    return intrinsic("ctpop.i64", bits.type, bits)


def pinned(vector: Vector) -> Vector:
    """`vector`, computed before any later load or store. This takes no instruction.

    Left alone, LLVM may move all of a loop's loads ahead of its arithmetic, until registers spill.
    """
    cpu = module.current().target
    needed = {8: "avx", 16: "avx512f"}.get(vector.lanes)
    if cpu.is_x86 and (needed is None or needed in cpu.features):
        register = "v"
    elif cpu.triple.startswith(("aarch64", "arm64")) and vector.lanes == 4:
        register = "w"
    else:
        return vector
    return emit(vector.type, f'call {vector.type} asm sideeffect "", "={register},0"({vector})')
