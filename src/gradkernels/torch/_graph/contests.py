"""Whether a fused call may replace some nodes of Dynamo's graph on a GPU, where Inductor competes.

The trial has the nodes alone. Within the whole graph, Inductor would also merge them with their
neighbours and choose their layout, so a call that could lose by that is not tried.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from gradkernels.torch import _report, _trials
from gradkernels.torch._devices import device_of
from gradkernels.torch._graph import internals, nodes
from gradkernels.torch._graph.nodes import value

_MARGIN = 0.75
"""The share of Inductor's time that a fused call may take. Of a norm's three passes over memory,
a neighbour's kernel could have hidden about one."""


def _steps(last: fx.Node, inputs: list[fx.Node]) -> list[fx.Node]:
    """The nodes that lead from the inputs to the last one, in the graph's order."""
    found, waiting = set(), [last]
    while waiting:
        if (node := waiting.pop()) not in found and node not in inputs:
            found.add(node)
            waiting += node.all_input_nodes
    return sorted(found)


def _is_fixed(given: Any) -> bool:
    return isinstance(given, Tensor) and all(type(n) is int for n in given.shape + given.stride())


def _unfit(inputs: list[fx.Node], steps: list[fx.Node]) -> str | None:
    if not all(_is_fixed(value(it)) for it in inputs) or not all(
        it.op.startswith("call_") for it in steps
    ):
        return "sizes that vary"
    is_moved = value(inputs[0]).ndim == 4 and not all(map(nodes.is_last, (inputs[0], steps[-1])))
    return "Inductor chooses the layout of images" if is_moved else None


def _contest(
    title: str, target: Any, arguments: Any, inputs: list[fx.Node], steps: list[fx.Node]
) -> _trials.Contest:
    """The sides take the inputs' tensors, and then the constants, which only tell calls apart."""
    module = fx.GraphModule(torch.nn.Module(), nodes.extracted(steps, inputs, steps[-1:]))
    compiled: list[Callable[..., Any]] = []

    def ours(*given: Any) -> Any:
        return target(*fx.node.map_arg(arguments, dict(zip(inputs, given, strict=False)).get))

    def rival(*given: Any) -> Any:
        if not compiled:
            compiled.append(internals.by_inductor(module, given[:-1]))
        return compiled[0](*given[:-1])

    given = *map(value, inputs), fx.node.map_arg(arguments, inputs.index)
    trains = value(steps[-1]).requires_grad
    return _trials.Contest(title, ours, lambda *it: module(*it[:-1]), given, trains, rival, _MARGIN)


def loses(operator: str, title: str, target: Any, arguments: Any, last: fx.Node) -> bool:
    """Whether `last` and the steps before it stay, and `target(*arguments)` is not to replace them.

    `target` runs the declared `operator`, and `title` tells it from all other targets. `report`
    counts a reason once for each compilation.
    """
    found: dict[fx.Node, None] = {}
    fx.node.map_arg(arguments, found.setdefault)
    steps = _steps(last, inputs := list(found))
    reason = (
        device_of(value(last)).refusal(operator, is_implicit=True)
        or _unfit(inputs, steps)
        or _trials.objection(_contest(title, target, arguments, inputs, steps))
    )
    if reason:
        _report.record(operator, reason)
    return bool(reason)
