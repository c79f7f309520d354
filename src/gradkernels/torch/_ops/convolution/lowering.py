"""From ATen's convolutions to the kernel nodes of `targets`, wherever the rules on speed allow."""

import operator
from typing import Any

import torch
from torch import fx

from gradkernels._ops.convolution import windows
from gradkernels._ops.convolution.problem import Forward as ForwardProblem
from gradkernels._ops.convolution.problem import convolution
from gradkernels.torch._devices import device_of
from gradkernels.torch._graph import internals, nodes
from gradkernels.torch._graph.nodes import value
from gradkernels.torch._ops.convolution.targets import (
    BiasGradient,
    FilterGradient,
    Forward,
    InputGradient,
    Target,
    Transposed,
)

aten = torch.ops.aten

_BACKWARD = "convolution_backward"


def _settings(x: fx.Node, weight: fx.Node, y: fx.Node, geometry: Any) -> dict[str, Any] | None:
    """The fields of a `Target` from x to y, but for the layout. None leaves the node to ATen."""
    stride, padding, dilation, transposed, extra, groups = geometry
    rank = value(x).ndim - 2
    if not all(map(nodes.is_for_kernels, (x, weight, y))) or not 1 <= rank <= 3:
        return None
    if not all(type(it) is int for it in (*stride, *padding, *dilation, *extra, groups)):
        return None
    if value(weight).dtype != value(x).dtype or (transposed and max(extra) >= min(stride)):
        return None
    if rank == 1 and any(nodes.is_last(it) is not False for it in (x, weight, y)):
        return None  # Tracing foresees another layout than PyTorch gives.
    x_size, taps = (tuple(map(internals.hint, value(it).shape)) for it in (x, weight))
    device = device_of(value(x))
    if device.slower_type(value(x)):
        return None
    window = windows.window(rank, stride, padding, dilation)
    settings = window._asdict() | {"groups": groups, "modes": ("zeros",) * rank}
    attributes = Target(**settings, name="").attributes(f"NC{'DHW'[-rank:]}")
    problem = convolution(ForwardProblem, x_size, taps, attributes)
    is_last = bool(nodes.is_last(x))
    return None if device.slower_by_model(problem, value(x), is_last, lambda: True) else settings


def _forward(node: Any) -> None:
    input, weight, bias, *geometry = node.args
    transposed, is_last = geometry[3], nodes.is_last(node)
    sides = (node, weight, input) if transposed else (input, weight, node)
    if is_last is None or (settings := _settings(*sides, geometry)) is None:
        return
    settings |= {"channels_last": is_last, "name": "convolution"}
    if transposed:
        target = Transposed(**settings, output_padding=tuple(geometry[4]))
        nodes.replace(node, target, input, weight, bias)
    else:
        nodes.replace(node, Forward(**settings), input, None, weight, bias, None)


def _backward(node: Any) -> None:
    """Give each gradient a node. A transposed convolution's x and y have changed places."""
    dy, input, weight, _, *geometry, _ = node.args
    transposed, results = geometry[3], sorted(node.users, key=lambda user: -user.args[1])
    settings = _settings(*((dy, weight, input) if transposed else (input, weight, dy)), geometry)
    if settings is None or any(it.args[1] < 2 and nodes.is_last(it) is None for it in results):
        return
    x, dy_of_x = (dy, input) if transposed else (input, dy)
    for result in results:
        node.prepend(result)
        if result.args[1] == 2:
            nodes.replace(result, BiasGradient(name=_BACKWARD), dy)
            continue
        own: dict[str, Any] = settings | {"channels_last": nodes.is_last(result), "name": _BACKWARD}
        if result.args[1] == 1:
            nodes.replace(result, FilterGradient(**own), x, None, weight, dy_of_x)
        elif transposed:
            nodes.replace(result, Forward(**own), dy, None, weight, None, None)
        else:
            nodes.replace(result, InputGradient(**own), x, None, weight, dy)
    node.graph.erase_node(node)


def lower(graph: fx.Graph, trains: bool) -> None:
    """Replace ATen's convolutions by ours, with a node of its own for each gradient."""
    graph.eliminate_dead_code()
    for node in graph.find_nodes(op="call_function", target=aten.convolution.default):
        _forward(node)
    for node in graph.find_nodes(op="call_function", target=aten.convolution_backward.default):
        if all(user.target is operator.getitem for user in node.users):
            _backward(node)
