"""Working in place again, wherever a functional graph would allocate for nothing."""

from typing import Any

import torch
from torch import fx

from gradkernels.torch._graph import nodes

aten = torch.ops.aten

_NAMES = {
    "Tensor": "add sub mul div",
    "default": "relu leaky_relu silu gelu sigmoid tanh hardtanh hardswish clamp elu",
}
"""ATen's elementwise operators that have a twin which works in place, by overload."""

_IN_PLACE = {
    getattr(getattr(aten, name), overload): getattr(getattr(aten, f"{name}_"), overload)
    for overload, names in _NAMES.items()
    for name in names.split()
}
_COMMUTING = aten.add.Tensor, aten.mul.Tensor


def _may_overwrite(node: fx.Node, operand: Any) -> bool:
    """Whether the operand is the graph's own, has the node's form, and has no later reader."""
    if not (isinstance(operand, fx.Node) and nodes.laid_alike(node, operand)):
        return False
    if nodes.is_view(operand) or nodes.is_seen_outside(operand):
        return False
    views = list(nodes.aliases(operand))
    is_dead = all(user <= node for view in views for user in view.users)
    return is_dead and not any(it in views[1:] for it in node.all_input_nodes)


def work_in_place(graph: fx.Graph) -> None:
    """Let elementwise steps overwrite an operand that has no later reader.

    The graph's outputs must include all that it saves for a backward pass.
    """
    for node in graph.nodes:
        if node.target not in _IN_PLACE or not nodes.is_for_kernels(node):
            continue
        if not _may_overwrite(node, node.args[0]) and node.target in _COMMUTING and not node.kwargs:
            node.args = node.args[::-1] if _may_overwrite(node, node.args[1]) else node.args
        if _may_overwrite(node, node.args[0]):
            node.meta["in place"] = _IN_PLACE[node.target]
    for node in graph.nodes:  # Only now, or they would count as views of their operands.
        node.target = node.meta.pop("in place", node.target)
