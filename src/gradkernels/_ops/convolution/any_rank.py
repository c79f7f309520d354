"""The front ends' private convolution operators, whose rank is that of their `data_format`.

One spatial axis is called W. The arguments are otherwise those of the public operators, but for
`padding_modes`. That says for each spatial axis what its `pads` hold, in PyTorch's words: "zeros",
"replicate", "reflect" or "circular". Causal padding is `pads` that are all in front.
"""

from collections.abc import Sequence

from gradkernels._core.arguments import Integers, Sizes
from gradkernels._core.arrays import Array
from gradkernels._core.call import Call
from gradkernels._core.operator import declare
from gradkernels._ops.convolution import calls, reference
from gradkernels._ops.convolution.calls import ANY_RANK
from gradkernels._ops.convolution.derivatives import OF_BIAS, Trio

_TRIO = Trio("_convolution")


@declare(
    reference=reference.forward,
    back_ends=calls.CPU_ONLY,
    derivative=_TRIO.of_forward,
    example=lambda n: calls.example(1, n, ["x", "filter"]) | {"bias": (10,)},
)
def _convolution(
    x: Array,
    filter: Array,
    strides: Integers,
    pads: Integers,
    dilations: Integers,
    groups: int = 1,
    data_format: str = "NCW",
    *,
    bias: Array | None = None,
    filter_format: str | None = None,
    padding_modes: Sequence[str] | None = None,
    out: Array | None = None,
    implementation: str | None = None,
) -> Call[Array]:
    """Cross-correlate x with `filter`, and add `bias`."""
    formats = data_format, filter_format
    given = calls.attributes(ANY_RANK, strides, pads, dilations, groups, *formats, padding_modes)
    return calls.forward(x, filter, bias, given, out, implementation)


@declare(
    reference=reference.input_gradient,
    back_ends=calls.CPU_ONLY,
    derivative=[*_TRIO.of_input_gradient, OF_BIAS],
    example=lambda n: (
        calls.example(1, n, ["input_size", "filter", "out_backprop"]) | {"bias": (6,)}
    ),
)
def _convolution_backprop_input(
    input_size: Sizes,
    filter: Array,
    out_backprop: Array,
    strides: Integers,
    pads: Integers,
    dilations: Integers,
    groups: int = 1,
    data_format: str = "NCW",
    *,
    bias: Array | None = None,
    filter_format: str | None = None,
    padding_modes: Sequence[str] | None = None,
    out: Array | None = None,
    implementation: str | None = None,
) -> Call[Array]:
    """Compute the gradient of x. As a transposed convolution, add `bias` before rounding."""
    formats = data_format, filter_format
    given = calls.attributes(ANY_RANK, strides, pads, dilations, groups, *formats, padding_modes)
    return calls.input_gradient(input_size, filter, out_backprop, bias, given, out, implementation)


@declare(
    reference=reference.filter_gradient,
    back_ends=calls.OF_FILTER_GRADIENT,
    derivative=_TRIO.of_filter_gradient,
    example=lambda n: calls.example(1, n, ["x", "filter_size", "out_backprop"]),
)
def _convolution_backprop_filter(
    x: Array,
    filter_size: Sizes,
    out_backprop: Array,
    strides: Integers,
    pads: Integers,
    dilations: Integers,
    groups: int = 1,
    data_format: str = "NCW",
    *,
    filter_format: str | None = None,
    padding_modes: Sequence[str] | None = None,
    out: Array | None = None,
    implementation: str | None = None,
) -> Call[Array]:
    """Compute the gradient of the filter."""
    formats = data_format, filter_format
    given = calls.attributes(ANY_RANK, strides, pads, dilations, groups, *formats, padding_modes)
    return calls.filter_gradient(x, filter_size, out_backprop, given, out, implementation)
