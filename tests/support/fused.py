"""A convolution with a residual and an activation, as a `Case`.

Only compiled graphs make this call, so it is no declared operator.
"""

import functools

from gradkernels._core.call import Call
from gradkernels._core.explain import _explained
from gradkernels._core.reference import by_formula
from gradkernels._ops.activations import activation_of
from gradkernels._ops.array_primitives import ON_ARRAYS
from gradkernels._ops.convolution import calls, graphed, reference
from tests.support.case import Case


def _describe(
    x, filter, strides, pads, dilations, groups=1, data_format="NCW", *,
    bias=None, residual=None, filter_format=None, padding_modes=None,
    activation=None, slope=None, out=None, implementation=None,
):  # fmt: skip
    window = strides, pads, dilations, groups, data_format, filter_format, padding_modes
    given, activation = calls.attributes(calls.ANY_RANK, *window), activation_of(activation, slope)
    made = graphed.forward([x], 1, filter, given, activation, bias, residual)
    call = Call(made.problem, made.inputs, out, implementation)
    call.back_ends = made.back_ends
    return call


def _formula(problem, x, filter, bias, residual):
    (y,) = reference.forward(problem, x, filter, bias)
    z = y if residual is None else y + residual
    return [problem.activation.function.value(ON_ARRAYS, z, problem.activation.slope)]


@functools.wraps(_describe, assigned=())
def fused_forward(*arguments, **options):
    return _describe(*arguments, **options).run()


class _FusedCase(Case):
    def describe(self):
        return _describe(**self.arguments)

    def explain(self):
        return _explained(self.describe())

    def reference(self):
        return (by_formula(self.describe(), _formula),)


def with_epilogue(case, **further):
    """A forward convolution's case, with `residual`, `activation`, `slope` or `padding_modes`."""
    return _FusedCase(fused_forward, case.arguments | further)
