"""The conformance kit from Python: cases for an operator, and a check of any function against them.

The cases are those that `gradkernels cases` writes, and the bounds those of `gradkernels check`.

Example:
    >>> import gradkernels as gk
    >>> from gradkernels import testing
    >>> for case in testing.cases("AvgPool3dGrad", count=3):
    ...     testing.check(gk.reference.avg_pool3d_grad, case)
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gradkernels._conformance import generating, huge, judging, verdict
from gradkernels._conformance.case import Case
from gradkernels._core.arrays import NumpyArray
from gradkernels._core.errors import invalid
from gradkernels._core.optional import is_tensor

__all__ = ["Case", "cases", "check"]


def cases(
    operator: str,
    count: int = 30,
    seed: int = 0,
    *,
    dtypes: Sequence[str] | None = None,
    layouts: Sequence[str] | None = None,
    kinds: Sequence[str] | None = None,
    shape: Sequence[int] | None = None,
    attributes: Mapping[str, Any] | None = None,
) -> Iterator[Case]:
    """Yield cases for an operator. The same arguments give the same cases.

    Args:
        operator: The name of a function in `gradkernels`, or CANN's name for it.
        count: From 1 to 100,000. A larger count only adds cases to a smaller one's.
        seed: Any integer from 0 to 2**31 - 1.
        dtypes: Some of "float32", "float16", "bfloat16", and for a filter gradient "hifloat8".
        layouts: One or both of channels "first" and "last".
        kinds: Some of "random", "edges", "tiles", "hard", "integer", "large" and "huge". By
            default, all but "huge".
        shape: One shape for the forward's input, channels first in either layout.
        attributes: Only cases that have these, such as `{"antialias": False}`.

    Raises:
        InvalidArgumentError: An argument is out of range, or no such case can be made.

    Example:
        >>> next(cases("resize_bicubic_grad", dtypes=["float16"], shape=[1, 3, 8, 8]))
        resize_bicubic_grad-0000-random-float16-first
    """
    return generating.generate(operator, count, seed, dtypes, layouts, kinds, shape, attributes)


def _in_float64(case: Case, name: str, result: Any) -> NumpyArray:
    shape = huge.shape_of(case, name)
    if case._huge and name in huge.batched(case) and getattr(result, "shape", None) == shape:
        result, shape = result[np.array(case._huge.stored)], case._outputs[name].shape
    try:
        array = np.asarray(result.detach().cpu().double() if is_tensor(result) else result)
        if array.dtype.kind in "cOSU":  # Complex numbers, objects and strings.
            raise TypeError
        with np.errstate(invalid="ignore"):  # Widening a signalling NaN warns.
            array = array.astype(np.float64)
    except (TypeError, ValueError):
        message = f"{name} must be an array of real numbers, got {result!r:.80}"
        raise AssertionError(message) from None
    if array.shape != shape:
        raise AssertionError(f"{name} must have the shape {shape}, got {array.shape}")
    return array


def check(function: Callable[..., Any], case: Case) -> None:
    """Call `function(**case.inputs, **case.attributes)`, and fail unless its result is right.

    It may return arrays or tensors of any float type, several in a tuple. Any None is skipped.

    Raises:
        AssertionError: The result is wrong. The message says where, and the likely cause.
        InvalidArgumentError: `function` is not callable, or `case` not a `Case`.

    Example:
        >>> import gradkernels as gk
        >>> case = next(cases("avg_pool2d"))
        >>> check(lambda **given: 2 * gk.reference.avg_pool2d(**given), case)  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        AssertionError: avg_pool2d-0000-random-float32-first is wrong
        ...
          likely: a constant factor of 2
    """
    __tracebackhide__ = True  # For pytest.
    if not callable(function):
        raise invalid("function", function, "be callable")
    if not isinstance(case, Case):
        raise invalid("case", type(case).__name__, "come from gradkernels.testing.cases")
    standards = judging.standards(case)
    returned = function(**huge.arguments(case))
    listed = returned if isinstance(returned, (tuple, list)) else [returned]
    results = [it for it in listed if it is not None]
    if len(results) != len(standards):
        names = ", ".join(standards)
        raise AssertionError(f"{case.name} has the outputs {names}, but got {len(results)}")
    answer = {
        name: _in_float64(case, name, it) for name, it in zip(standards, results, strict=True)
    }
    found = verdict.judge(case, standards, answer)
    if found.faults:
        raise AssertionError("\n".join([f"{case.name} is wrong", *found.details()]))
