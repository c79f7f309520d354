"""Drawing the arguments of each family's operators. An invalid draw is made anew."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

from gradkernels._conformance.case import Form, computed, declaration, described, results_of
from gradkernels._conformance.dice import Dice
from gradkernels._core.arguments import Shape
from gradkernels._core.arrays import Array
from gradkernels._core.dtypes import DType
from gradkernels._ops.activations import FUNCTIONS
from gradkernels._ops.normalisation.operators import KINDS

Arguments = dict[str, Any]

_SUMS = "ones", "constant", "one sign", "blank background"
"""Data on which a sum's rounding errors do not cancel, or would show."""


def _result_shape(forward: str, attributes: Arguments, **shapes: Any) -> Shape:
    """A forward's result shape. It refuses a size past the limits, before any data is drawn."""
    forms = {name: Form(tuple(shape), DType.FLOAT32) for name, shape in shapes.items()}
    return next(iter(results_of(described(forward, attributes, forms)).values())).shape


def _window(dice: Dice, size: int) -> tuple[int, int, int, int, int]:
    """A convolution's taps, stride, dilation and pads along one axis."""
    taps = dice.pick(1, 2, 3, 3, 3, 5)
    stride, dilation = dice.pick(1, 1, 1, 2), dice.pick(1, 1, 1, 2)
    before, after = (dice.between(0, taps - 1) for _ in range(2))
    return dice.edge(
        (taps, stride, dilation, before, after),
        (size, 1, 1, 0, 0),
        (taps, taps + 1, 1, before, after),
        (taps, stride, dilation, taps + 2, after),
        (taps, 63, 1, 0, 255),
        (2, 1, 255, 255, 0),
    )


def _convolution(rank: int, name: str, dice: Dice) -> Arguments:
    trouble, (batch, channels, *sizes) = dice.trouble(*_SUMS, "long sum"), dice.sizes(rank)
    if trouble == "long sum" and not dice.shape:  # bfloat16 stops counting at 256.
        trouble, batch, sizes = "ones", 600, [2] * rank
    divisors = [n for n in (2, 3, channels) if channels % n == 0]
    groups = 1 if dice.dtype is DType.HIFLOAT8 else dice.pick(1, 1, 1, dice.pick(*divisors))
    outputs = groups * dice.pick(
        *([15, 16, 17, 33] if dice.kind == "tiles" and groups < 4 else range(1, 7))
    )
    taps, strides, dilations, *pads = zip(*(_window(dice, size) for size in sizes), strict=True)
    first = f"NC{'DHW'[-rank:]}"
    data_format = "".join(dice.arranged(first))
    order = dice.pick(data_format, data_format, first, f"{first[2:]}CN")
    filter = [(outputs, channels // groups, *taps)[first.index(axis)] for axis in order]
    attributes = {
        "strides": dice.arranged([1, 1, *strides]),
        "pads": [pad for pair in zip(*pads, strict=True) for pad in pair],
        "dilations": dice.arranged([1, 1, *dilations]),
        "groups": groups,
        "data_format": data_format,
        "filter_format": order,
    }
    x = dice.arranged([batch, channels, *sizes])
    y = _result_shape(f"conv{rank}d", attributes, x=x, filter=filter)
    if name.endswith("_filter"):
        factors = {"x": dice.array(x, trouble), "out_backprop": dice.array(y, trouble)}
        return factors | {"filter_size": filter} | attributes
    weights = {"filter": dice.array(filter, "" if trouble == "blank background" else trouble)}
    if name.endswith("_input"):
        return weights | {"out_backprop": dice.array(y, trouble), "input_size": x} | attributes
    bias = {"bias": dice.array([outputs])} if dice.flag() else {}
    return {"x": dice.array(x, trouble)} | weights | bias | attributes


def _rank(rank: int | None, dice: Dice) -> int:
    return rank or (len(dice.shape) - 2 if dice.shape else dice.between(1, 3))


def _pooling_window(dice: Dice, sizes: list[int]) -> Arguments:
    kernel = [dice.edge(dice.between(2, 4), 1, size, size + 1) for size in sizes]
    return {
        "kernel_size": kernel,
        "stride": [dice.edge(dice.between(1, taps), taps + 1, 255) for taps in kernel],
        "padding": [dice.edge(dice.between(0, taps // 2), 0, taps // 2) for taps in kernel],
        "ceil_mode": dice.flag(),
    }


def _resampled(
    name: str, dice: Dice, x: list[int], attributes: Arguments, trouble: str
) -> Arguments:
    """The arguments of a forward or of its gradient, from the forward's attributes."""
    forward = name.removesuffix("_grad")
    first, second, *_ = inspect.signature(declaration(name).check).parameters
    source = next(iter(inspect.signature(declaration(forward).check).parameters))
    y = _result_shape(forward, attributes, **{source: x})
    if name == forward:
        return {first: dice.array(x, trouble)} | attributes
    attributes.pop("size", None)
    return {first: dice.array(y, trouble), second: x} | attributes


def _average_pooling(rank: int, name: str, dice: Dice) -> Arguments:
    trouble, x = dice.trouble(*_SUMS, "large", "infinity", "long sum"), dice.sizes(rank)
    window = _pooling_window(dice, x[2:])
    if trouble == "long sum" and not dice.shape:
        side, trouble = {2: 31, 3: 9}[rank], "ones"
        x = [1, 2, *[2 * side - 1] * rank]
        window = {
            "kernel_size": [side] * rank,
            "stride": [1] * rank,
            "padding": [0] * rank,
            "ceil_mode": False,
        }
    divisor = dice.pick(1, 4) if dice.kind == "integer" else dice.edge(None, 1, 7, -3, 0)
    counting = {"count_include_pad": dice.flag(), "divisor_override": divisor}
    attributes = window | counting | {"data_format": dice.data_format(rank)}
    return _resampled(name, dice, dice.arranged(x), attributes, trouble)


def _adaptive_pooling(name: str, dice: Dice) -> Arguments:
    x = dice.sizes(rank := _rank(None, dice))
    size = [dice.edge(dice.between(1, n), 1, n, n + 3) for n in x[2:]]
    attributes = {"size": size, "data_format": dice.data_format(rank)}
    return _resampled(name, dice, dice.arranged(x), attributes, dice.trouble(*_SUMS, "large"))


def _resizing(fixed_rank: int | None, name: str, dice: Dice) -> Arguments:
    x = dice.sizes(rank := _rank(fixed_rank, dice))
    mode = (
        "cubic"
        if fixed_rank
        else dice.pick("nearest", "nearest-exact", "linear", "linear", "cubic")
    )
    trouble = dice.trouble("constant", "blank background", "scale of 1.1", "strong reduction")
    size = [dice.edge(dice.between(max(n // 2, 2), 2 * n + 2), 1, n, 4 * n) for n in x[2:]]
    scales = None
    if trouble == "strong reduction":
        size = [max(n // 5, 1) for n in x[2:]]
    elif trouble == "scale of 1.1" or dice.pick(True, False, False, False):
        scales = [1.1 if trouble else dice.pick(0.6, 1.5, 1.7, 2.0, 2.3) for _ in size]
        size = [max(math.floor(n * scale), 1) for n, scale in zip(x[2:], scales, strict=True)]
    interpolates = "nearest" not in mode
    attributes = (
        {"size": size}
        | ({} if fixed_rank else {"mode": mode})
        | {
            "align_corners": interpolates and dice.flag(),
            "scales": scales,
            "data_format": dice.data_format(rank),
            "antialias": interpolates and dice.pick(False, False, True),
        }
    )
    return _resampled(name, dice, dice.arranged(x), attributes, trouble)


def _max_pooling(name: str, dice: Dice) -> Arguments:
    x = dice.sizes(rank := _rank(None, dice))
    dilation = [dice.pick(1, 1, 2) for _ in range(rank)]
    attributes = _pooling_window(dice, x[2:]) | {
        "dilation": dilation,
        "data_format": dice.data_format(rank),
    }
    y = _result_shape("max_pool", attributes, x=(x := dice.arranged(x)))
    pooled = {"x": dice.array(x, dice.trouble("ones", "blank background", "infinity"))}
    if name == "max_pool":
        return pooled | attributes | {"return_indices": dice.flag()}
    _, indices = computed("max_pool", pooled | attributes | {"return_indices": True})
    return {
        "grad_output": dice.array(y),
        "indices": dice.stored(indices, DType.INT64),
        "x": x,
    } | attributes


def _normalisation(name: str, dice: Dice) -> Arguments:
    rank = len(dice.shape) - 2 if dice.shape else dice.edge(dice.between(1, 3), 0, 4)
    x, forward = dice.sizes(rank), name.removesuffix("_grad")
    groups = dice.edge(dice.pick(*(n for n in range(1, 9) if x[1] % n == 0)), 1, x[1])
    parameter_type = dice.pick(dice.dtype, DType.FLOAT32)

    def parameter(mean: float = 0) -> Any:
        return dice.stored(dice.values([x[1]], mean=mean), parameter_type)

    given: Arguments = {"gamma": dice.edge(parameter(1), None)}
    given |= {"beta": dice.edge(parameter(), None)}
    given |= {"data_format": dice.data_format(rank), "eps": dice.edge(1e-5, 0.0, 0.1)}
    if forward == "group_norm_swish":
        swish = {"swish_scale": dice.edge(dice.pick(1.0, 1.0, 1.702), 0.0, -1.0, 30.0)}
        given |= {"num_groups": groups} | swish | {"activate": dice.edge(True, False)}
    else:
        given |= _any_norm(dice, groups, parameter)
    trouble = dice.trouble("large mean", "blank background", "large", "one sign")
    mean = (trouble == "large mean") * (300 if dice.dtype is DType.FLOAT32 else 20)
    attributes = {key: it for key, it in given.items() if not hasattr(it, "shape")}
    arrays = {key: it.shape for key, it in given.items() if hasattr(it, "shape")}
    _result_shape(forward, attributes, x=dice.arranged(x), **arrays)
    given = {"x": dice.array(dice.arranged(x), trouble, mean)} | given
    return given if name == forward else _for_its_gradient(forward, dice, given)


def _any_norm(dice: Dice, groups: int, parameter: Callable[..., Any]) -> Arguments:
    kind = dice.pick(*KINDS, "running")
    activation = dice.pick(None, *FUNCTIONS)
    given: Arguments = {"kind": kind.replace("running", "batch"), "activation": activation}
    if kind == "group":
        given["num_groups"] = groups
    if kind == "running":
        variance = dice.stored(abs(parameter()).astype(float) + 0.5, DType.FLOAT32)
        given |= {"running_mean": parameter(), "running_variance": variance}
    if activation in ("leaky_relu", "swish"):
        given["slope"] = dice.edge(dice.pick(None, 0.2), 0.0, -0.5, 3.0)
    return given | ({"slopes": parameter()} if activation == "prelu" else {})


def _for_its_gradient(forward: str, dice: Dice, given: Arguments) -> Arguments:
    """A gradient's arguments, with the statistics that its forward gives, in float32."""
    names = [port.name for port in declaration(forward).describe(**given).problem.results if port]
    results = dict(zip(names, computed(forward, given), strict=True))
    statistics = {
        key: dice.stored(results[key], DType.FLOAT32) if key in results else None
        for key in ("mean", "rstd")
    }
    if forward == "group_norm_swish":
        del given["eps"]
        given |= {f"{key}_is_require": dice.edge(True, False) for key in ("dgamma", "dbeta")}
    return {"dy": dice.array(given["x"].shape)} | statistics | given


def _from_its_example(name: str, dice: Dice) -> Arguments:
    """Arguments from the declaration's example, for an operator of none of these families."""
    operator = declaration(name)
    parameters = inspect.signature(operator.check).parameters
    return {
        key: dice.array(it) if parameters[key].annotation in (Array, Array | None) else it
        for key, it in operator.example(dice.between(1, 3)).items()
    }


_FAMILIES: dict[str, Callable[[str, Dice], Arguments]] = {
    **{f"conv{rank}d": functools.partial(_convolution, rank) for rank in (2, 3)},
    **{f"avg_pool{rank}d": functools.partial(_average_pooling, rank) for rank in (2, 3)},
    "adaptive_avg_pool": _adaptive_pooling,
    "resize_bicubic": functools.partial(_resizing, 2),
    "resize": functools.partial(_resizing, None),
    "max_pool": _max_pooling,
    "group_norm_swish": _normalisation,
    "norm": _normalisation,
}
"""By the forward's name."""

RANKS = {"conv2d": [2], "conv3d": [3], "avg_pool2d": [2], "avg_pool3d": [3], "resize_bicubic": [2]}
RANKS |= {name: list(range(7)) for name in ("group_norm_swish", "norm")}
"""The numbers of spatial axes that a forward takes, if they are not 1 to 3."""


def forward_of(name: str) -> str:
    return name.removesuffix("_grad").partition("_backprop")[0]


def draw(name: str, dice: Dice) -> Arguments:
    """Arrays and attributes for the operator."""
    return _FAMILIES.get(forward_of(name), _from_its_example)(name, dice)
