"""Giving each node that the kernels take a way to them which passes no dispatcher."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from gradkernels._core.recording import Recorder
from gradkernels.torch import _registered, _route
from gradkernels.torch._graph import internals, nodes
from gradkernels.torch._ops.spellings import OVERRIDES, WITHOUT_SECOND_RESULT


@dataclass(frozen=True)
class Bound:
    """The target of a node that the kernels take, until `stretches` makes it fit to run."""

    name: str
    """The name of the operator, for profiles."""
    run: Callable[..., Any]
    """The function of a `Recorder` and the node's arguments."""

    @property
    def __name__(self) -> str:
        return self.name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(Recorder(), *args, **kwargs)


@functools.lru_cache(maxsize=256)
def _attempted(name: str, stock: Callable[..., Any]) -> Bound:
    """The target for one of ATen's operators, or for a `Kernel`. Equal ones get the same."""
    ours = stock.run if isinstance(stock, nodes.Kernel) else OVERRIDES[name].kernel
    return Bound(name, _route.attempting(name, ours, stock))


def _drop_second_result(node: fx.Node, twin: str) -> None:
    """Replace a node by the operator `twin`, if only its first result is read."""
    match list(node.users):
        case [result] if result.target is operator.getitem and result.args[1] == 0:
            nodes.replace(
                result, _attempted(twin, getattr(torch.ops.aten, twin).default), *node.args
            )
            node.graph.erase_node(node)


def bind(graph: fx.Graph) -> None:
    """Give each node that the kernels take a `Bound` target."""
    for node in list(graph.nodes):
        target: Any = node.target
        name = internals.aten_name(target)
        if isinstance(target, nodes.Kernel):
            node.target = _attempted(target.name, target)
        elif node.op != "call_function" or not node.args or not nodes.is_for_kernels(node.args[0]):
            continue
        elif target in _registered.RECORDED:
            node.target = Bound(target.overloadpacket.__name__, _registered.RECORDED[target])
        elif (
            name in OVERRIDES
            and OVERRIDES[name].kernel
            and not (node.kwargs or internals.writes(node))
        ):
            node.target = _attempted(name, target)
            if name in WITHOUT_SECOND_RESULT:
                _drop_second_result(node, WITHOUT_SECOND_RESULT[name])
