"""Random arguments for each family's operators. The caller draws again if they are invalid."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gradkernels._conformance.case import ArraySpec, computed, described, operators, results_of
from gradkernels._conformance.sampler import LARGE, Sampler
from gradkernels._core.arguments import Shape
from gradkernels._core.arrays import Array
from gradkernels._core.dtypes import DType
from gradkernels._ops.activations import FUNCTIONS
from gradkernels._ops.normalisation.operators import KINDS

Arguments = dict[str, Any]

_SUMS = "ones", "constant", "one sign", "blank background"
"""Names of data on which a sum's rounding errors do not cancel, or would show."""


def _result_shape(forward: str, attributes: Arguments, **shapes: Any) -> Shape:
    """A forward's result shape. It refuses a size past the limits, before any data is drawn."""
    specs = {name: ArraySpec(tuple(shape), DType.FLOAT32) for name, shape in shapes.items()}
    return next(iter(results_of(described(forward, attributes, specs)).values())).shape


def _window(sampler: Sampler, axis: int, size: int) -> tuple[int, int, int, int, int]:
    """A convolution's taps, stride, dilation and pads along one axis."""
    if sampler.keeps_size():
        return (taps := sampler.pick(1, 3)), 1, 1, taps // 2, taps // 2
    taps = sampler.pick(1, 2, 3, 3, 3, 5)
    stride, dilation = sampler.pick(1, 1, 1, 2), sampler.pick(1, 1, 1, 2)
    before, after = (sampler.between(0, taps - 1) for _ in range(2))
    edges = [
        (size, 1, 1, 0, 0),
        (taps, taps + 1, 1, before, after),
        (taps, stride, dilation, taps + 2, after),
        (taps, 63, 1, 0, 255),
        (2, 1, 255, 255, 255),  # With both pads, each tap meets the input.
    ]
    return sampler.edge_in_turn((taps, stride, dilation, before, after), *edges, offset=2 * axis)


def _with_two_windows(sampler: Sampler, sizes: list[int], *window: Sequence[int]) -> list[int]:
    """Spatial sizes, lengthened so that a stride past the kernel leads to a second window.

    Otherwise it would have no effect. `window` has the kernel's sizes, strides and dilations.
    """
    return [
        max(size, stride + (taps - 1) * dilation + 1)
        if stride > taps and not sampler.shape
        else size
        for size, taps, stride, dilation in zip(sizes, *window, strict=True)
    ]


def _convolution(name: str, sampler: Sampler) -> Arguments:
    hazard = sampler.hazard(*_SUMS, "long sum")
    batch, channels, *sizes = sampler.sizes(rank := _rank(name, sampler))
    if hazard == "long sum" and not sampler.shape:  # bfloat16 stops counting at 256.
        hazard, batch, sizes = "ones", 600, [2] * rank
    divisors = [n for n in (2, 3, channels) if channels % n == 0]
    is_encoded = sampler.dtype is DType.HIFLOAT8
    groups = 1 if is_encoded else sampler.pick(1, 1, 1, sampler.pick(*divisors))
    groups = sampler.setting("groups", groups)
    per_group = [15, 16, 17, 33] if sampler.kind == "tiles" and groups < 4 else range(1, 7)
    outputs = groups * sampler.setting("group outputs", sampler.pick(*per_group))
    drawn = zip(*(_window(sampler, *it) for it in enumerate(sizes)), strict=True)
    names = "kernel_size", "stride", "dilation", "pad before", "pad after"
    taps, strides, dilations, *pads = map(sampler.setting, names, drawn)
    sizes = _with_two_windows(sampler, sizes, taps, strides, dilations)
    if sampler.keeps_size():
        outputs = channels
    elif sampler.kind == "large" and sampler.turn % 3 == 1:  # Then the filter is large too.
        outputs = groups * (LARGE // (channels * math.prod(taps)) + 1)
    first = f"NC{'DHW'[-rank:]}"
    data_format = "".join(sampler.arranged(first))
    order = sampler.pick(data_format, data_format, first, f"{first[2:]}CN")
    order = sampler.setting("filter_format", order)
    filter = [(outputs, channels // groups, *taps)[first.index(axis)] for axis in order]
    steps = {
        "strides": sampler.arranged([1, 1, *strides]),
        "pads": [pad for pair in zip(*pads, strict=True) for pad in pair],
        "dilations": sampler.arranged([1, 1, *dilations]),
    }
    attributes = sampler.as_wanted(steps)
    attributes |= {"groups": groups, "data_format": data_format, "filter_format": order}
    x = sampler.arranged([batch, channels, *sizes])
    y = _result_shape(f"conv{rank}d", attributes, x=x, filter=filter)
    if name.endswith("_filter"):
        factors = sampler.arrays({"x": x, "out_backprop": y}, hazard)
        return factors | {"filter_size": filter} | attributes
    weights = sampler.arrays({"filter": filter}, "" if hazard == "blank background" else hazard)
    if name.endswith("_input"):
        factors = weights | sampler.arrays({"out_backprop": y}, hazard)
        return factors | {"input_size": x} | attributes
    bias = sampler.arrays({"bias": [outputs]} if sampler.setting("bias", sampler.flag()) else {})
    return sampler.arrays({"x": x}, hazard) | weights | bias | attributes


def _rank(name: str, sampler: Sampler) -> int:
    """The number of spatial axes: the only one possible, that of the given shape, or 1 to 3."""
    if len(ranks := family_of(name).ranks) == 1:
        return ranks[0]
    return len(sampler.shape) - 2 if sampler.shape else sampler.between(1, 3)


def _pooling_axis(sampler: Sampler, axis: int, size: int) -> tuple[int, int, int]:
    """A pooling's kernel size, stride and padding along one axis."""
    if sampler.keeps_size():
        return (taps := sampler.pick(1, 2, 3)), 1, taps // 2
    taps = sampler.edge(sampler.between(2, 4), 1, size, size + 1)
    usual = sampler.between(1, taps)
    stride = sampler.edge_in_turn(usual, 255, usual, usual, taps + 1, usual, offset=2 * axis)
    return taps, stride, sampler.edge(sampler.between(0, taps // 2), 0, taps // 2)


def _pooling_window(
    sampler: Sampler, x: list[int], dilation: list[int]
) -> tuple[list[int], Arguments]:
    """The input's sizes `x`, lengthened to suit a pooling's window, and its attributes."""
    drawn = zip(*(_pooling_axis(sampler, *it) for it in enumerate(x[2:])), strict=True)
    kernel, stride, padding = map(list, drawn)
    window = {"kernel_size": kernel, "stride": stride, "padding": padding}
    sizes = _with_two_windows(sampler, x[2:], kernel, stride, dilation)
    return x[:2] + sizes, sampler.as_wanted(window | {"ceil_mode": sampler.flag()})


def _resampled(
    name: str, sampler: Sampler, x: list[int], attributes: Arguments, hazard: str
) -> Arguments:
    """The arguments of a forward or its gradient, from the forward's sizes `x` and attributes."""
    forward, x = name.removesuffix("_grad"), sampler.arranged(x)
    attributes = sampler.settled(attributes)
    first, second, *_ = inspect.signature(operators()[name].check).parameters
    source = next(iter(inspect.signature(operators()[forward].check).parameters))
    y = _result_shape(forward, attributes, **{source: x})
    if name == forward:
        return sampler.arrays({first: x}, hazard) | attributes
    attributes.pop("size", None)
    return sampler.arrays({first: y}, hazard) | {second: x} | attributes


def _average_pooling(name: str, sampler: Sampler) -> Arguments:
    hazard = sampler.hazard(*_SUMS, "large", "infinity", "long sum")
    x = sampler.sizes(rank := _rank(name, sampler))
    x, window = _pooling_window(sampler, x, [1] * rank)
    if hazard == "long sum" and not sampler.shape:
        side, hazard = {2: 31, 3: 9}[rank], "ones"
        x = [1, 2, *[2 * side - 1] * rank]
        window |= {"kernel_size": [side] * rank, "stride": [1] * rank}
        window |= {"padding": [0] * rank, "ceil_mode": False}
    divisor = sampler.edge_in_turn(None, None, 1, 7, -3, 0)
    divisor = sampler.pick(1, 4) if sampler.kind == "integer" else divisor
    counting = {"count_include_pad": sampler.flag(), "divisor_override": divisor}
    attributes = window | counting | {"data_format": sampler.data_format(rank)}
    return _resampled(name, sampler, x, attributes, hazard)


def _adaptive_pooling(name: str, sampler: Sampler) -> Arguments:
    x = sampler.sizes(rank := _rank(name, sampler))
    size = [sampler.edge(sampler.between(1, n), 1, n, n + 3) for n in x[2:]]
    size = [max(n - 1, 1) for n in x[2:]] if sampler.keeps_size() else size
    attributes = {"size": size, "data_format": sampler.data_format(rank)}
    return _resampled(name, sampler, x, attributes, sampler.hazard(*_SUMS, "large"))


def _resizing(name: str, sampler: Sampler) -> Arguments:
    x, is_bicubic = sampler.sizes(rank := _rank(name, sampler)), "bicubic" in name
    modes = "nearest", "nearest-exact", "linear", "linear", "cubic"
    mode = "cubic" if is_bicubic else sampler.pick(*modes)
    hazard = sampler.hazard("constant", "blank background", "scale of 1.1", "strong reduction")
    usual = [
        sampler.pick(sampler.between(n // 3 + 1, n), sampler.between(n, 2 * n + 2)) for n in x[2:]
    ]
    size = [sampler.edge(it, 1, n, 4 * n) for it, n in zip(usual, x[2:], strict=True)]
    scales = None
    if sampler.keeps_size():
        size = [n + sampler.between(1, 3) for n in x[2:]]
    elif hazard == "strong reduction":
        size = [max(n // 5, 1) for n in x[2:]]
    elif hazard == "scale of 1.1" or sampler.pick(True, False, False, False):
        scales = [1.1 if hazard else sampler.pick(0.6, 1.5, 1.7, 2.0, 2.3) for _ in size]
        size = [max(math.floor(n * scale), 1) for n, scale in zip(x[2:], scales, strict=True)]
    interpolates = "nearest" not in mode
    switches = sampler.in_turn("", "align_corners", "antialias", "", "align_corners antialias")
    attributes: Arguments = {"size": size} if is_bicubic else {"size": size, "mode": mode}
    attributes |= {
        "align_corners": interpolates and "align_corners" in switches,
        "scales": scales,
        "data_format": sampler.data_format(rank),
        "antialias": interpolates and "antialias" in switches,
    }
    return _resampled(name, sampler, x, attributes, hazard)


def _max_pooling(name: str, sampler: Sampler) -> Arguments:
    x = sampler.sizes(rank := _rank(name, sampler))
    dilation = [sampler.pick(1, 1, 2) for _ in range(rank)]
    x, attributes = _pooling_window(sampler, x, dilation)
    attributes |= {"dilation": dilation, "data_format": sampler.data_format(rank)}
    attributes = sampler.settled(attributes)
    y = _result_shape("max_pool", attributes, x=(x := sampler.arranged(x)))
    pooled = sampler.arrays({"x": x}, sampler.hazard("ones", "blank background", "infinity"))
    if name == "max_pool":
        return pooled | attributes | sampler.settled({"return_indices": sampler.flag()})
    _, indices = computed("max_pool", pooled | attributes | {"return_indices": True})
    arrays = sampler.arrays({"grad_output": y}) | {"indices": sampler.stored(indices, DType.INT64)}
    return arrays | {"x": x} | attributes


def _normalisation(name: str, sampler: Sampler) -> Arguments:
    rank = len(sampler.shape) - 2 if sampler.shape else sampler.edge(sampler.between(1, 3), 0, 4)
    x, forward = sampler.sizes(rank), name.removesuffix("_grad")
    groups = sampler.edge(sampler.pick(*(n for n in range(1, 9) if x[1] % n == 0)), 1, x[1])
    groups = sampler.setting("groups", groups)
    is_wide = sampler.setting("float32 parameters", sampler.flag())
    parameter_type = DType.FLOAT32 if is_wide else sampler.dtype

    def parameter(mean: float = 0) -> Any:
        return sampler.stored(sampler.values([x[1]], mean=mean), parameter_type)

    given: Arguments = {
        key: parameter(mean) if sampler.setting(key, sampler.edge(True, False)) else None
        for key, mean in (("gamma", 1), ("beta", 0))
    }
    given["data_format"] = sampler.data_format(rank)
    given["eps"] = sampler.setting("eps", sampler.edge(1e-5, 0.0, 0.1))
    if forward == "group_norm_swish":
        usual = sampler.pick(1.0, 1.0, 1.702)
        edges = (0.0, True), (-1.0, True), (30.0, True), (usual, False), (1.702, False)
        scale, activate = sampler.edge_in_turn((usual, True), *edges)
        given["num_groups"] = groups
        given |= sampler.settled({"swish_scale": scale, "activate": activate})
    else:
        given |= _norm_attributes(sampler, groups, parameter)
    hazard = sampler.hazard("large mean", "blank background", "large", "one sign")
    mean = (hazard == "large mean") * (300 if sampler.dtype is DType.FLOAT32 else 20)
    arrays = {key: it.shape for key, it in given.items() if hasattr(it, "shape")}
    attributes = {key: it for key, it in given.items() if key not in arrays}
    _result_shape(forward, attributes, x=sampler.arranged(x), **arrays)
    given = sampler.arrays({"x": sampler.arranged(x)}, hazard, mean) | given
    return given if name == forward else _for_its_gradient(forward, sampler, given)


def _norm_attributes(sampler: Sampler, groups: int, parameter: Callable[..., Any]) -> Arguments:
    """The arguments that only `norm` has. A wanted kind or activation is too rare to wait for."""
    chosen = {**sampler.attributes, **sampler.settings}
    kind = chosen.get("kind", sampler.pick(*KINDS, "batch"))
    activation = chosen.get("activation", sampler.pick(None, *FUNCTIONS))
    given: Arguments = {"kind": kind, "activation": activation}
    if kind == "group":
        given["num_groups"] = groups
    if kind == "batch" and sampler.setting("running_mean", sampler.flag()):
        variance = sampler.stored(abs(parameter()).astype(float) + 0.5, DType.FLOAT32)
        given |= {"running_mean": parameter(), "running_variance": variance}
    if activation in ("leaky_relu", "swish"):
        given["slope"] = chosen.get("slope", sampler.edge(sampler.pick(None, 0.2), 0.0, -0.5, 3.0))
    return given | ({"slopes": parameter()} if activation == "prelu" else {})


def _for_its_gradient(forward: str, sampler: Sampler, given: Arguments) -> Arguments:
    """A gradient's arguments, with the statistics that its forward gives, in float32."""
    names = [port.name for port in operators()[forward].describe(**given).problem.results if port]
    results = dict(zip(names, computed(forward, given), strict=True))
    statistics = {
        key: sampler.stored(results[key], DType.FLOAT32) if key in results else None
        for key in ("mean", "rstd")
    }
    if forward == "group_norm_swish":
        del given["eps"]
        wanted = {f"{key}_is_require": sampler.edge(True, False) for key in ("dgamma", "dbeta")}
        given |= sampler.settled(wanted)
    return sampler.arrays({"dy": given["x"].shape}) | statistics | given


def _from_its_example(name: str, sampler: Sampler) -> Arguments:
    """Arguments from the declaration's example, for an operator that `_FAMILIES` lacks."""
    operator = operators()[name]
    parameters = inspect.signature(operator.check).parameters
    example = operator.example(sampler.between(1, 3))
    arrays = [key for key in example if parameters[key].annotation in (Array, Array | None)]
    return {**example, **sampler.arrays({key: example[key] for key in arrays})}


class Family(NamedTuple):
    """How to draw the arguments of a forward operator and of its gradients."""

    draw: Callable[[str, Sampler], Arguments]
    ranks: Sequence[int] = (1, 2, 3)
    """The numbers of spatial axes that they take."""


_FAMILIES = {
    **{f"conv{rank}d": Family(_convolution, [rank]) for rank in (2, 3)},
    **{f"avg_pool{rank}d": Family(_average_pooling, [rank]) for rank in (2, 3)},
    "adaptive_avg_pool": Family(_adaptive_pooling),
    "resize_bicubic": Family(_resizing, [2]),
    "resize": Family(_resizing),
    "max_pool": Family(_max_pooling),
    "group_norm_swish": Family(_normalisation, range(7)),
    "norm": Family(_normalisation, range(7)),
}


def family_of(name: str) -> Family:
    forward = name.removesuffix("_grad").partition("_backprop")[0]
    return _FAMILIES.get(forward, Family(_from_its_example))
