"""The activations. Each is described once, for every back end, front end and reference.

A formula is plain arithmetic on z, so it can be traced on the CPU, compiled by Triton, or run on
arrays. Its argument `m` brings the `Primitives`, since the fastest sigmoid differs by chip.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Protocol

from gradkernels._core.arguments import choice, real
from gradkernels._core.errors import invalid

SLOPE = "the slope"
"""In `Function.in_pytorch`, it marks the argument that holds the slope."""

_LARGEST_SLOPE = 2.0**64
_Spellings = Mapping[str, Mapping[str, Any]]


class Primitives(Protocol):
    """What a back end has besides +, −, × and comparisons."""

    def where(self, condition: Any, if_true: Any, if_false: Any) -> Any: ...

    def fma(self, a: Any, b: Any, c: Any) -> Any:
        """a · b + c."""

    def relu(self, z: Any) -> Any:
        """max(z, 0), in which a NaN stays. Where it is differentiated, its slope at 0 is 0."""

    def sigmoid(self, z: Any, scale: Any) -> Any:
        """1 / (1 + exp(−scale · z))."""

    def normal_distribution(self, z: Any) -> Any:
        """Φ(z)."""

    def normal_density(self, z: Any) -> Any:
        """Φ′(z)."""


FUNCTIONS: dict[str, type["Function"]] = {}
"""The activations, by the name that users give. Each subclass of `Function` enters itself."""


class Function:
    """The description of an activation. This base is the identity."""

    name: ClassVar[str] = "identity"
    in_pytorch: ClassVar[_Spellings] = {}
    """The functions of `torch.nn.functional` that compute it, each with the arguments for that."""
    default_slope: ClassVar[float | None] = None
    """The slope where a call gives none. None if the function has no slope."""
    learns_slopes: ClassVar[bool] = False
    """Whether its slope is a parameter with a value for each channel."""
    is_rectifier: ClassVar[bool] = False
    """Whether it commutes with any factor of 0 or more, and so with a dropout."""
    is_costly: ClassVar[bool] = False
    """Whether keeping its gradient in cache is cheaper than computing that again."""
    kinks: ClassVar[tuple[float, ...]] = ()
    """The values of z at which its derivative jumps."""

    def __init_subclass__(cls) -> None:
        FUNCTIONS[cls.name] = cls

    @staticmethod
    def value(m: "Primitives", z: "Any", slope: "Any") -> "Any":
        return z

    @staticmethod
    def gradient(m: "Primitives", dy: "Any", z: "Any", slope: "Any") -> "Any":
        """dy times the derivative at z."""
        return dy


class Relu(Function):
    """max(z, 0). A NaN stays, and lets dy through."""

    name, is_rectifier, kinks = "relu", True, (0.0,)
    in_pytorch = {"relu": {}}

    @staticmethod
    def value(m: "Primitives", z: "Any", slope: "Any") -> "Any":
        return m.relu(z)

    @staticmethod
    def gradient(m: "Primitives", dy: "Any", z: "Any", slope: "Any") -> "Any":
        return m.where(z <= 0.0, 0.0, dy)


class LeakyRelu(Function):
    """z where it is positive, else slope · z."""

    name, default_slope, is_rectifier, kinks = "leaky_relu", 0.01, True, (0.0,)
    in_pytorch: ClassVar[_Spellings] = {"leaky_relu": {"negative_slope": SLOPE}}

    @staticmethod
    def value(m: "Primitives", z: "Any", slope: "Any") -> "Any":
        return m.where(z > 0.0, z, z * slope)

    @staticmethod
    def gradient(m: "Primitives", dy: "Any", z: "Any", slope: "Any") -> "Any":
        return m.where(z > 0.0, dy, dy * slope)


class Prelu(LeakyRelu):
    """A LeakyReLU that learns its slopes."""

    name, learns_slopes = "prelu", True
    in_pytorch = {"prelu": {"weight": SLOPE}}


class Gelu(Function):
    """z · Φ(z)."""

    name, is_costly = "gelu", True
    in_pytorch = {"gelu": {"approximate": "none"}}

    @staticmethod
    def value(m: "Primitives", z: "Any", slope: "Any") -> "Any":
        return z * m.normal_distribution(z)

    @staticmethod
    def gradient(m: "Primitives", dy: "Any", z: "Any", slope: "Any") -> "Any":
        return dy * m.fma(z, m.normal_density(z), m.normal_distribution(z))


class Swish(Function):
    """z · sigmoid(slope · z), which is SiLU for a slope of 1."""

    name, default_slope, is_costly = "swish", 1.0, True
    in_pytorch = {"silu": {}}

    @staticmethod
    def value(m: "Primitives", z: "Any", slope: "Any") -> "Any":
        return z * m.sigmoid(z, slope)

    @staticmethod
    def gradient(m: "Primitives", dy: "Any", z: "Any", slope: "Any") -> "Any":
        gate = m.sigmoid(z, slope)  # z comes last, so that no product overflows.
        return dy * m.fma(z, gate * m.fma(gate, -slope, slope), gate)


class Relu6(Function):
    """min(max(z, 0), 6). A NaN stays, and stops dy."""

    name, kinks = "relu6", (0.0, 6.0)
    in_pytorch = {"relu6": {}, "hardtanh": {"min_val": 0, "max_val": 6}}

    @staticmethod
    def value(m: "Primitives", z: "Any", slope: "Any") -> "Any":
        return m.where(z >= 6.0, 6.0, m.relu(z))

    @staticmethod
    def gradient(m: "Primitives", dy: "Any", z: "Any", slope: "Any") -> "Any":
        return m.where(z > 0.0, m.where(z < 6.0, dy, 0.0), 0.0)


class Hardswish(Function):
    """z · relu6(z + 3) / 6."""

    name, kinks = "hardswish", (-3.0, 3.0)
    in_pytorch = {"hardswish": {}}

    @staticmethod
    def value(m: "Primitives", z: "Any", slope: "Any") -> "Any":
        return z * m.where(z <= -3.0, 0.0, m.where(z >= 3.0, 1.0, (z + 3.0) * (1 / 6)))

    @staticmethod
    def gradient(m: "Primitives", dy: "Any", z: "Any", slope: "Any") -> "Any":
        return m.where(z <= -3.0, 0.0, m.where(z >= 3.0, dy, dy * m.fma(z, 1 / 3, 0.5)))


class Sigmoid(Function):
    """1 / (1 + exp(−z))."""

    name, is_costly = "sigmoid", True
    in_pytorch = {"sigmoid": {}}

    @staticmethod
    def value(m: "Primitives", z: "Any", slope: "Any") -> "Any":
        return m.sigmoid(z, 1.0)

    @staticmethod
    def gradient(m: "Primitives", dy: "Any", z: "Any", slope: "Any") -> "Any":
        gate = m.sigmoid(z, 1.0)
        return dy * (gate * (1.0 - gate))


class GeluTanh(Function):
    """GELU's tanh form, z · sigmoid(z · (a + b · z²)), where a = 2 · √(2 / π) and b = 0.044715 · a.

    The sigmoid is flat long before z² reaches 1000, so that is cut off there and cannot overflow.
    """

    name, is_costly = "gelu_tanh", True
    in_pytorch = {"gelu": {"approximate": "tanh"}}

    @staticmethod
    def value(m: "Primitives", z: "Any", slope: "Any") -> "Any":
        square = m.where(z * z < 1000.0, z * z, 1000.0)
        return z * m.sigmoid(z, m.fma(square, 0.07135481627260025, 1.5957691216057308))

    @staticmethod
    def gradient(m: "Primitives", dy: "Any", z: "Any", slope: "Any") -> "Any":
        square = m.where(z * z < 1000.0, z * z, 1000.0)
        gate = m.sigmoid(z, m.fma(square, 0.07135481627260025, 1.5957691216057308))
        steepness = m.fma(square, 3 * 0.07135481627260025, 1.5957691216057308)
        return dy * m.fma(z, gate * (1.0 - gate) * steepness, gate)


class Activation(NamedTuple):
    """An activation as a call has it. The default is the identity."""

    name: str = Function.name
    slope: Any = 1.0
    """The slope, a float. In the PyTorch front end, a PReLU has its weight here."""

    @property
    def function(self) -> type[Function]:
        return FUNCTIONS.get(self.name, Function)

    @property
    def is_identity(self) -> bool:
        return self.name == Function.name


def checked_slope(name: str, slope: Any) -> float:
    """Check the argument `name`, which is a Swish's slope."""
    if abs(number := real(name, slope)) > _LARGEST_SLOPE:
        raise invalid(name, slope, "be at most 2**64 in magnitude")
    return number


def activation_of(name: Any, slope: Any = None) -> Activation:
    """Check an operator's `activation` and `slope`. None is the identity, or the default slope."""
    function = Function if name is None else FUNCTIONS[choice("activation", name, FUNCTIONS)]
    if slope is None:
        return Activation(function.name, function.default_slope or 1.0)
    if function.default_slope is None or function.learns_slopes:
        has = "slopes" if function.learns_slopes else "none"
        raise invalid("slope", slope, f"be None, since {function.name} has {has}")
    return Activation(function.name, (checked_slope if function is Swish else real)("slope", slope))
