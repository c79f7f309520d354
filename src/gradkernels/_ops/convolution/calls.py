"""The checks that turn the arguments of a convolution of any rank into a `Call`; its back ends."""

from collections.abc import Collection
from typing import Any

from gradkernels._core.arguments import choice, integer, integers
from gradkernels._core.arrays import Array, encodable_operand, operand, optional_operand
from gradkernels._core.call import Call
from gradkernels._core.errors import invalid
from gradkernels._core.plan import BackEnd, BackEnds, Implementations
from gradkernels._ops.convolution.problem import (
    Attributes,
    FilterGradient,
    Forward,
    InputGradient,
    Padding,
    convolution,
    data_formats,
)

ANY_RANK = 0
"""The `rank` with which `attributes` takes the rank from `data_format`."""

_DATA_FORMATS: dict[int, tuple[str, ...]] = {rank: data_formats(rank) for rank in (1, 2, 3)}
_DATA_FORMATS[ANY_RANK] = sum(_DATA_FORMATS.values(), ())
_ZEROS = {2: "two", 4: "four", 6: "six"}


def attributes(
    rank: int,
    strides: Any,
    pads: Any,
    dilations: Any,
    groups: Any,
    data_format: Any,
    filter: Any,
    padding_modes: Any = None,
) -> Attributes:
    """Check each of the attributes by itself. `filter` is the filter's format."""
    data_format = choice("data_format", data_format, _DATA_FORMATS[rank])
    axes = len(data_format)
    if isinstance(pads, str):
        count = 2 * (axes - 2)
        advice = (
            f'gradkernels.same_pads gives those of "SAME", and "VALID" is {_ZEROS[count]} zeros'
        )
        raise invalid("pads", pads, f"be a list of {count} integers", advice)
    filter_formats = *_DATA_FORMATS[axes - 2], f"{data_format.strip('NC')}CN"
    return Attributes(
        integers("strides", strides, (axes,), 1),
        integers("pads", pads, (2 * (axes - 2),), 0),
        integers("dilations", dilations, (axes,), 1),
        integer("groups", groups, 1),
        data_format,
        choice("filter_format", data_format if filter is None else filter, filter_formats),
        () if padding_modes is None else _padding_modes(padding_modes, axes - 2),
    )


def _padding_modes(names: Any, rank: int) -> tuple[Padding, ...]:
    if not isinstance(names, (tuple, list)) or len(names) != rank:
        raise invalid("padding_modes", names, f"be None or a list of {rank} names")
    return tuple([Padding[choice("padding_modes", name, Padding.__members__)] for name in names])


def forward(
    x: Array, filter: Array, bias: Array | None, given: Attributes, out: Any, implementation: Any
) -> Call[Array]:
    """Make the call that computes y."""
    inputs = operand("x", x), operand("filter", filter), optional_operand("bias", bias)
    problem = convolution(Forward, inputs[0].form.shape, inputs[1].form.shape, given)
    return Call(problem, inputs, out, implementation)


def input_gradient(
    input_size: Any,
    filter: Array,
    dy: Array,
    bias: Array | None,
    given: Attributes,
    out: Any,
    implementation: Any,
) -> Call[Array]:
    """The call of dx, or with a bias, of a transposed convolution."""
    inputs = operand("out_backprop", dy), operand("filter", filter), optional_operand("bias", bias)
    size = integers("input_size", input_size, (len(given.data_format),), 0)
    problem = convolution(InputGradient, size, inputs[1].form.shape, given)
    if bias is not None and problem.copies_padding:
        raise invalid("bias", "an array", "be None unless the padding is zeros")
    return Call(problem, inputs, out, implementation)


def filter_gradient(
    x: Array, filter_size: Any, dy: Array, given: Attributes, out: Any, implementation: Any
) -> Call[Array]:
    """Make the call that computes dw."""
    size = integers("filter_size", filter_size, (len(given.data_format),), 1)
    inputs = encodable_operand("x", x), encodable_operand("out_backprop", dy)
    problem = convolution(FilterGradient, inputs[0].form.shape, size, given)
    return Call(problem, inputs, out, implementation)


def example(rank: int, batch: int, names: Collection[str]) -> dict[str, Any]:
    """The arguments of a declaration's example, which has the arrays and sizes in `names`."""
    sizes, ones = (4, 5, 7)[-rank:], (1,) * (rank + 2)
    x, filter, y = (batch, 6, *sizes), (10, 6, *[3] * rank), (batch, 10, *sizes)
    shapes = {"x": x, "input_size": x, "filter": filter, "filter_size": filter, "out_backprop": y}
    window = {"strides": ones, "pads": (1,) * (2 * rank), "dilations": ones}
    return {name: shapes[name] for name in names} | window | {"data_format": data_formats(rank)[1]}


def _on_cpu() -> Implementations:
    from gradkernels._ops.convolution.cpu.choice import IMPLEMENTATIONS
    from gradkernels._ops.convolution.cpu.folding import with_folding

    return with_folding(IMPLEMENTATIONS)


def _filter_gradient_on_gpu() -> BackEnd:
    from gradkernels._ops.convolution.gpu.plans import BACK_END

    return BACK_END


CPU_ONLY = BackEnds(_on_cpu)
OF_FILTER_GRADIENT = BackEnds(_on_cpu, _filter_gradient_on_gpu)
