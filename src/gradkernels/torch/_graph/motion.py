"""Whether steps of Dynamo's graph may be merged. That graph still changes tensors in place.

Merged steps run where the last of them stood, so the others pass all that lies between.
"""

from collections.abc import Collection, Iterator

import torch
from torch import fx

from gradkernels.torch._graph import internals
from gradkernels.torch._graph.nodes import value
from gradkernels.torch._graph.spelling import name_of


def returns_its_input(node: fx.Node) -> bool:
    """Whether the node works in place, or else does nothing."""
    return any(value(node) is value(it) for it in node.all_input_nodes)


def between(parts: Collection[fx.Node]) -> Iterator[fx.Node]:
    """The other calls from the first of these nodes to the last."""
    node, last = min(parts), max(parts)
    while (node := node.next) < last and node.op != "root":
        if node not in parts and node.op not in ("placeholder", "get_attr"):
            yield node


def _may_have_effects(node: fx.Node) -> bool:
    """Whether the node may change a tensor, or a setting such as autocast."""
    name = name_of(node)
    is_known = name and "norm" not in name and not name.endswith("_") and "out" not in node.kwargs
    return not is_known or value(node) is None or returns_its_input(node)


def may_merge(parts: Collection[fx.Node], have_effects: bool = False) -> bool:
    """Whether these nodes may run as one, where the last of them stands.

    Parts that `have_effects`, on running statistics or on random numbers, pass nothing.
    """
    return not any(have_effects or _may_have_effects(node) for node in between(parts))


def _reshapes_in_place(node: fx.Node) -> bool:
    name = name_of(node)
    operator = getattr(torch.ops.aten, name, None) if name.endswith("_") else None
    overloads = [getattr(operator, it) for it in operator.overloads()] if operator else []
    return any(torch.Tag.inplace_view in it.tags for it in overloads)


def can_be_read(graph: fx.Graph) -> bool:
    """Whether each node's noted value is a plain tensor, with the shape that it had at that node.

    Not after a step such as `squeeze_`, in forward-mode differentiation, or under `torch.func`.
    """
    targets = (it.target for it in graph.nodes if it.target is not internals.asks_for_transforms)
    names = (f"{getattr(it, '__module__', '')} {it}" for it in targets)
    has_transforms = any("functorch" in name or "dual_level" in name for name in names)
    return not has_transforms and not any(map(_reshapes_in_place, graph.nodes))
