"""The ways in which a program spells an operator: in ATen, as a module, and in a graph.

The operators' modules fill these tables, and the drivers read them.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor, fx

from gradkernels._core.problem import Problem
from gradkernels.torch import _report
from gradkernels.torch._internals import is_pytorchs

F = TypeVar("F", bound=Callable[..., Any])

Sizes: TypeAlias = int | Sequence[int]

NAMES = {
    **dict.fromkeys(["x", "image", "out_backprop", "input_size"], "input"),
    **dict.fromkeys(["filter", "gamma"], "weight"),
    **dict.fromkeys(["y", "dx"], "the result"),
    "beta": "bias",
    "slopes": "slope",
    "running_variance": "running_var",
    "strides": "stride",
    "pads": "padding",
    "dilations": "dilation",
    "scales": "scale_factor",
}
"""PyTorch's names for the declared operators' arguments, which the functions' errors use."""

ops = torch.ops.gradkernels


class Override(NamedTuple):
    """How the kernels stand in for one of ATen's operators.

    Results have PyTorch's types and strides, since a forward may run here and its backward in
    PyTorch, or the other way round. Either function may raise `DeclinedError`.
    """

    kernel: Callable[..., Any] | None
    """The function below autograd. It takes a `Recorder`, and then ATen's arguments."""
    with_history: Callable[..., Tensor | None] | None = None
    """A function above autograd, for eager calls whose backward is not ATen's. None declines."""
    is_composite: bool = False
    """Whether PyTorch makes it of other operators, which autograd and export have to see."""
    out_overload: str = ""
    """The overload that fills a given tensor, if that does not go through the plain one."""
    on_gpu: str = ""
    """The declared operator whose kernels it would run on a GPU. Without one it stays off GPUs."""
    is_for_cpu: bool = True
    adds_atomically: bool = False
    """Whether PyTorch's own GPU kernel does, which deterministic mode therefore refuses."""


OVERRIDES: dict[str, Override] = {}
"""What `enable` replaces, by ATen's name."""


class Decomposed(NamedTuple):
    """How the kernels stand in for the slow steps that deterministic mode takes on a GPU."""

    operator: str
    """The declared operator that `ours` calls."""
    arranged: Callable[[Tensor], Tensor]
    """Gives the input the layout of the decomposition's result."""
    ours: Callable[..., Any]
    """The differentiable function of the decomposition's arguments."""
    on_cpu: Callable[..., Any]
    """The same by PyTorch's CPU kernel, for the trial. The decomposition would hold a float32
    tensor of the result's size for each tap."""


DECOMPOSITIONS: dict[str, Decomposed] = {}
"""What else `enable` replaces for GPUs, by its name in `torch._decomp.decompositions`."""


def override(name: str, kernel: Any, keeps_layout: bool = False, **details: Any) -> None:
    """Enter an `Override`, and perhaps its operator in `KEEPING_LAYOUT`."""
    OVERRIDES[name] = Override(kernel, **details)
    KEEPING_LAYOUT.update([getattr(torch.ops.aten, name)] if keeps_layout else [])
    _report.operators.add(name)


class Originals:
    """Functions that a kernel would skip, given by their paths under `torch`."""

    def __init__(self, *paths: str) -> None:
        self.paths, self._places = paths, []
        for owner, _, name in (f".{path}".rpartition(".") for path in paths):
            holder = operator.attrgetter(owner[1:])(torch) if owner else torch
            found = getattr(holder, name)
            self._places.append((holder, name, found if is_pytorchs(found) else None))
        self.methods = [name for holder, name, _ in self._places if isinstance(holder, type)]

    def are_in_place(self) -> bool:
        """Whether none of them has been patched."""
        return all(getattr(holder, name) is original for holder, name, original in self._places)


NO_GAIN: Callable[[Any], str | None] = lambda module: None  # noqa: E731


class Fusable(NamedTuple):
    """How the kernels stand in for a method of one class of modules."""

    method: Any
    run: Callable[..., Tensor | None]
    """The stand-in, of the module, an activation and the method's arguments. It gives None, and
    changes nothing, for a call that the method should take, or at which that raises or warns."""
    skipped: Originals
    takes_activation: bool
    gain_alone: Callable[[Any], str | None] = NO_GAIN
    """What is fused, in words, if the module gains over `enable` even without an activation."""
    is_inherited: bool = False
    """Whether it holds for subclasses."""
    direct: Any = None
    """A faster stand-in for plain eager calls, which also adds a residual: `norm/direct.py`."""


MODULES: dict[type, Fusable] = {}

FUNCTIONS: dict[Any, Fusable] = {}
"""The same for PyTorch's functions. In the module's place, a stand-in gets a call's other
`arguments` and `options`, as attributes."""

FORMULAS: list[tuple[Any, Any]] = []
"""The ways in which programs write a norm out, in x, axis and eps, each with its class of calls."""

BEFORE_AUTOGRAD: list[Callable[[fx.Graph], None]] = []
"""Passes over Dynamo's graph, which AOTAutograd then differentiates."""

AFTER_AUTOGRAD: list[Callable[[fx.Graph, bool], None]] = []
"""Passes over a functional graph of ATen's operators. They are told whether it has a backward."""

BEFORE_RUNNING: list[Callable[[fx.Graph], None]] = []
"""Passes over a forward's or a backward's own graph, once its layouts have been chosen."""

IN_GRAPHS: dict[object, Callable[..., Any]] = {}
"""Functions of PyTorch's that a compiled graph calls ours for, since AOTAutograd would take them
apart or foresee another layout than eager mode gives."""

WITHOUT_SECOND_RESULT: dict[str, str] = {}
"""ATen's operators that have a cheaper twin, for a graph that reads only their first result."""

KEEPING_LAYOUT: set[object] = set()
"""Operators, besides the pointwise ones, whose result has the layout of their input."""

Tensors = dict[str, Tensor]
"""A problem's arrays by name. Activations are channels-first and have a batch axis."""

EQUIVALENTS: dict[type, Callable[[Any], Callable[[Tensors], Any]]] = {}
"""For each family of problems: from one of them to its forward in PyTorch's own operators."""


STAND_INS: dict[type[Problem], Callable[..., Tensor]] = {}
"""PyTorch's operators on a problem and its valid inputs, for a GPU or a transform of autograd."""


class LackingError(Exception):
    """PyTorch has no equivalent of a problem."""


def equivalent(problem: Problem) -> Callable[[Tensors], Any]:
    """PyTorch's own forward for a problem, be that a forward or one of its gradients."""
    for family, find in EQUIVALENTS.items():
        if isinstance(problem, family):
            return find(problem)
    raise LackingError("PyTorch has no such operator")


def override_both(name: str, kernels: Sequence[Any], out: str = "", **details: Any) -> None:
    """Enter an operator and its `_backward`, and under the name `out` the overloads that fill.

    `with_history` is the forward's, and `adds_atomically` the backward's.
    """
    forward = details | {"adds_atomically": False}
    override(name, kernels[0], out_overload=out and f"{out}.out", **forward)
    details.pop("with_history", None)
    override(
        f"{name}_backward", kernels[1], out_overload=out and f"{out}_backward.grad_input", **details
    )


def rounds_up(axes: Sequence[Any], reaches: Sequence[int]) -> bool:
    """A pooling problem's `ceil_mode`: whether its last window, of such a length, hangs over."""
    ends = [
        (it.output - 1) * it.stride - it.padding + n for it, n in zip(axes, reaches, strict=True)
    ]
    return any(end > it.input + it.padding for it, end in zip(axes, ends, strict=True))


def for_rank(name: str, rank: int) -> Callable[[F], F]:
    """Name a function that is made once for each rank. Its docstring is a format string."""

    def named(function: F) -> F:
        function.__name__ = function.__qualname__ = name
        axes, fours = ("L", "H, W", "D, H, W")[rank - 1], ", ".join(["4"] * rank)
        function.__doc__ = (function.__doc__ or "").format(name=name, axes=axes, fours=fours)
        return function

    return named
