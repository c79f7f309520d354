"""A case taken apart into its settings: the choices from which `drawing.py` would make it again.

A setting is an attribute, a size, or whether an optional input is given. One for each spatial
axis is a list. Sizes are those of the forward, and channels are counted within a group.
"""

import inspect
import math
from typing import Any

from gradkernels._conformance import huge
from gradkernels._conformance.case import Case, operators
from gradkernels._core.dtypes import DType
from gradkernels._core.problem import Port
from gradkernels._ops.convolution.problem import Convolution
from gradkernels._ops.normalisation.problem import Normalisation
from gradkernels._ops.resampling.problem import AdaptiveAxis, SamplingAxis

Settings = dict[str, Any]

_OF_AN_AXIS = {
    "taps": "kernel_size",
    "kernel": "kernel_size",
    "stride": "stride",
    "dilation": "dilation",
    "padding": "padding",
    "before": "pad before",
    "after": "pad after",
}
"""The setting that each field of a problem's axis stands for."""

_COUNTS = "batch", "groups", "group channels", "group outputs", "input", "size"
LEAST = {
    **dict.fromkeys([*_COUNTS, "kernel_size", "stride", "dilation"], 1),
    **dict.fromkeys(["padding", "pad before", "pad after"], 0),
}
"""The settings that are whole numbers, and the least value of each."""

OPTIONAL_INPUTS = "bias", "gamma", "beta", "running_mean"

_NO_SETTINGS = "data_format", "num_groups", "slopes", "running_variance", "out", "implementation"
"""Arguments that follow from other settings, or are no part of a case."""


def _parameters(case: Case) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(operators()[case.operator].check).parameters)


def axes_of(problem: Any) -> tuple[Any, ...]:
    """The spatial axes of a convolution or resampling, and none for another problem."""
    return problem.own_axes if isinstance(problem, Convolution) else getattr(problem, "axes", ())


def _forward_input(problem: Any) -> Port:
    """The port of x, or of its gradient."""
    ports = [it for it in (*problem.inputs, *problem.results) if it]
    names = "x", "image", "original_image", "dx"
    port: Port = next((it for it in ports if it.name in names), ports[0])
    return port


def _geometry(problem: Any) -> Settings:
    """The settings that are read from the checked problem, which spells them in one way only."""
    x, axes = _forward_input(problem), axes_of(problem)
    is_group_norm = isinstance(problem, Normalisation) and problem.statistics.over == "group"
    found: Settings = {"groups": problem.groups} if is_group_norm else {}
    if isinstance(problem, Convolution):
        found = {"groups": problem.groups, "group outputs": problem.group_outputs}
        found["filter_format"] = problem.filter_format
    found["batch"] = x.shape[0] if x.batch_axes else 1
    found["group channels"] = x.shape[x.channel_axis or 0] // found.get("groups", 1)
    found["input"] = list(x.spatial)
    found["layout"] = "first" if x.channel_axis == x.batch_axes else "last"
    for field, name in _OF_AN_AXIS.items():
        if axes and type(getattr(axes[0], field, None)) is int:
            found[name] = [getattr(axis, field) for axis in axes]
    if axes and isinstance(axes[0], (SamplingAxis, AdaptiveAxis)):
        found["size"] = [axis.output for axis in axes]
    return found


def settings_of(case: Case) -> Settings:
    """A case's settings. `scales` is a tuple, since it shrinks as a whole and not axis by axis."""
    parameters, found = _parameters(case), _geometry(case._problem)
    for name, parameter in parameters.items():
        value = case.attributes.get(name, parameter.default)
        if name in OPTIONAL_INPUTS:
            found[name] = name in case.inputs
        elif name == "scales":
            found[name] = tuple(value) if isinstance(value, list) else value
        elif name not in {*found, *case.inputs, *_NO_SETTINGS}:
            found |= {} if isinstance(value, (list, tuple)) else {name: value}
    first = next(it.name for it in case._problem.inputs if it.name in case.inputs)
    found["dtype"] = case._specs[first].dtype.label
    if case.inputs.keys() & {"gamma", "beta"} and found["dtype"] != "float32":
        types = [case._specs[name].dtype for name in case.inputs.keys() & {"gamma", "beta"}]
        found["float32 parameters"] = DType.FLOAT32 in types
    return found


def plainest(case: Case) -> Settings:
    """For each setting that has one, the value that asks least of a kernel."""
    defaults = {name: it.default for name, it in _parameters(case).items()}
    plain = {name: it for name, it in defaults.items() if it is not inspect.Parameter.empty}
    plain |= {"layout": "first", "dtype": "float32", "float32 parameters": False}
    plain |= {"gamma": True, "beta": True, "bias": False, "running_mean": False}
    plain["filter_format"] = "NC" + "DHW"[-len(axes_of(case._problem)) :]
    return plain | LEAST


def size_of(case: Case) -> tuple[int, int]:
    """Orders cases from small to large: by their elements, then by settings that are not plain."""
    plain, unusual = plainest(case), 0
    for name, value in settings_of(case).items():
        values = value if isinstance(value, list) else [value]
        unusual += sum(it != plain.get(name, it) for it in values)
    return sum(math.prod(huge.shape_of(case, name)) for name in case._specs), unusual
