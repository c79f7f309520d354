"""Giving each node that the kernels take a way to them which passes no dispatcher."""

import functools
import operator
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import fx

from gradkernels.torch import _registered, _route
from gradkernels.torch._graph import internals, nodes
from gradkernels.torch._ops.spellings import OVERRIDES, WITHOUT_SECOND_RESULT


def _attempting(name: str, ours: Any, stock: Callable[..., Any]) -> Callable[..., Any]:
    function: Any = functools.partial(_route.attempt, name, ours, stock)
    function.__name__ = function.__qualname__ = name.replace(".", "_")
    return cast("Callable[..., Any]", function)


def _drop_second_result(node: fx.Node, twin: str) -> None:
    """Replace a node by the operator `twin`, if only its first result is read."""
    match list(node.users):
        case [result] if result.target is operator.getitem and result.args[1] == 0:
            stock = getattr(torch.ops.aten, twin).default
            nodes.replace(result, _attempting(twin, OVERRIDES[twin].kernel, stock), *node.args)
            node.graph.erase_node(node)


def bind(graph: fx.Graph) -> None:
    """Point each node that the kernels take straight at them. The graph is then only fit to run."""
    for node in list(graph.nodes):
        target, name = node.target, internals.aten_name(node.target)
        if isinstance(target, nodes.Kernel):
            node.target = _attempting(target.name, target.run, target)
        elif node.op != "call_function" or not node.args or not nodes.is_for_kernels(node.args[0]):
            continue
        elif target in _registered.ON_CPU:
            node.target = _registered.ON_CPU[target]
        elif name in OVERRIDES and OVERRIDES[name].kernel and not node.kwargs:
            node.target = _attempting(name, OVERRIDES[name].kernel, target)
            if name in WITHOUT_SECOND_RESULT:
                _drop_second_result(node, WITHOUT_SECOND_RESULT[name])
