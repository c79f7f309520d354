"""Giving each node that the kernels take a way to them which passes no dispatcher."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from gradkernels._core import ledger
from gradkernels.torch import _kernels, _operators, _replay, _report
from gradkernels.torch._compile import internals, nodes
from gradkernels.torch._compile.convolving import Sliding, bias_gradient, run_bias_gradient
from gradkernels.torch._overrides import OVERRIDES


def _named(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    function.__name__ = function.__qualname__ = name.replace(".", "_")
    return function


def _own(name: str, calls: Callable[..., Any]) -> Callable[..., Any]:
    """The replayed and counted form of a target that takes a recorder, and never declines."""
    state = object()

    def kernel(*arguments: Any) -> Any:
        start = ledger.now()
        results = _replay.repeated(state, arguments, lambda it: calls(it, *arguments))
        _report.record(name, None, start)
        return results

    return _named(name, kernel)


def _overridden(name: str, stock: Callable[..., Any]) -> Callable[..., Any]:
    return _named(name, functools.partial(_kernels.attempt, name, stock))


def _drop_indices(node: fx.Node, name: str) -> None:
    """Replace a max pooling whose indices nothing reads by one that has none."""
    match list(node.users):
        case [result] if result.target is operator.getitem and result.args[1] == 0:
            plain = getattr(torch.ops.aten, name.removesuffix("_with_indices")).default
            nodes.replace(
                result, _overridden(name.removesuffix("_with_indices"), plain), *node.args
            )
            node.graph.erase_node(node)


def bind(graph: fx.Graph) -> None:
    """Point each node that the kernels take straight at them. The graph is then only fit to run."""
    for node in list(graph.nodes):
        target = node.target
        if isinstance(target, Sliding):
            node.target = _own(target.__name__, target.run)
        elif target is bias_gradient:
            node.target = _own("convolution_backward", run_bias_gradient)
        elif node.op != "call_function" or not node.args or not nodes.is_for_kernels(node.args[0]):
            continue
        elif target in _operators.ON_CPU:
            node.target = _operators.ON_CPU[target]
        elif (name := internals.aten_name(target)) in OVERRIDES and not node.kwargs:
            node.target = _overridden(name, target)
            if name.endswith("_with_indices"):
                _drop_indices(node, name)
