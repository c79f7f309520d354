"""Finding a graph's chains: elementwise steps of one shape and layout, and sums of their values.

A chain runs where its last step stood. So it grows only until something else reads one of its
values, or may change its inputs.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from gradkernels._core.arguments import Shape
from gradkernels._core.dtypes import DType
from gradkernels._ops.elementwise.problem import Step
from gradkernels.torch._devices import device_of
from gradkernels.torch._graph import internals, nodes
from gradkernels.torch._graph.nodes import value
from gradkernels.torch._ops.elementwise.expressions import Reduction, expression_of, reduction_of
from gradkernels.torch._ops.elementwise.target import NAME, Chain, Output

_MOST_STEPS = 24
"""The longest chain. More would spill registers, and take long to compile."""

_FEWEST_TERMS = 8
"""The shortest sum. The partial sums of shorter ones are nearly as many as the terms."""


class _Member(NamedTuple):
    """A node that a chain can take."""

    expression: Any
    reduction: Reduction | None
    domain: fx.Node
    """The node whose shape and layout the chain has: itself, or what it reduces."""


def _long_axes(node: fx.Node) -> list[int]:
    """A dense tensor's axes of more than one element, from the outermost to the innermost."""
    shape = value(node).shape
    return [it for it in nodes.memory_order(node) or () if not nodes.equal([shape[it]], [1])]


def _leaves(expression: Any) -> Iterator[Any]:
    if isinstance(expression, tuple):
        for operand in expression[1:]:
            yield from _leaves(operand)
    else:
        yield expression


def _is_readable(operand: Any, node: fx.Node) -> bool:
    """Whether the operand is a number, or a tensor without gaps along the node's innermost axis."""
    if not isinstance(tensor := value(operand), Tensor):
        return isinstance(tensor, (int, float, torch.SymInt, torch.SymFloat))
    if not nodes.is_for_kernels(operand):
        return False
    axis = [0, *_long_axes(node)][-1] - value(node).ndim
    if not -tensor.ndim <= axis < 0 or nodes.equal([tensor.shape[axis]], [1]):
        return True
    if nodes.memory_order(operand) is None:
        return internals.hint(tensor.stride(axis)) <= 1
    return bool(_long_axes(operand)[-1] == axis + tensor.ndim)


def _is_plain(reduction: Reduction, source: fx.Node, node: fx.Node) -> bool:
    """Whether a reduction is long, is along one of the two innermost axes, and moves no axis."""
    axes, shape = _long_axes(source), value(source).shape
    kept = [it for it in axes if it not in reduction.axes]
    is_long = math.prod(internals.hint(shape[it]) for it in reduction.axes) >= _FEWEST_TERMS
    is_in_order = all(it == sorted(it) for it in (kept, _long_axes(node)))
    return is_long and is_in_order and not reduction.axes.isdisjoint(axes[-2:])


def _member(node: Any) -> _Member | None:
    if node.op != "call_function" or not nodes.is_for_kernels(node):
        return None
    if nodes.memory_order(node) is None:
        return None
    if reduction := reduction_of(node):
        source = node.args[0]
        is_taken = nodes.is_for_kernels(source) and _is_plain(reduction, source, node)
        return _Member(source, reduction, source) if is_taken else None
    if (expression := expression_of(node)) is None:
        return None
    operands = list(_leaves(expression))
    has_tensor = any(isinstance(value(it), Tensor) for it in operands)
    is_taken = has_tensor and all(_is_readable(it, node) for it in operands)
    return _Member(expression, None, node) if is_taken else None


_Group = dict[fx.Node, _Member]


def _ends(group: _Group) -> tuple[list[fx.Node], list[fx.Node]]:
    """A chain's inputs, the tensors first, and its outputs."""
    read = dict.fromkeys(it for node in group for it in node.all_input_nodes if it not in group)
    inputs = sorted(read, key=lambda it: not isinstance(value(it), Tensor))
    return inputs, [it for it in group if any(user not in group for user in it.users)]


def _may_join(node: fx.Node, member: _Member, group: _Group) -> bool:
    """Whether a node may go on from the values that it reads of a chain."""
    if any(group[it].reduction for it in node.all_input_nodes if it in group):
        return False
    ours, theirs = member.domain, next(iter(group.values())).domain
    is_alike = nodes.equal(value(ours).shape, value(theirs).shape)
    return is_alike and _long_axes(ours) == _long_axes(theirs)


def _groups(graph: fx.Graph) -> Iterator[_Group]:
    """The nodes of each chain, in the graph's order."""
    growing: list[_Group] = []
    for node in graph.nodes:
        ends_all = node.op == "output" or internals.writes(node) or internals.is_foreign(node)
        met = [it for it in growing if ends_all or any(read in it for read in node.all_input_nodes)]
        growing = [it for it in growing if it not in met]
        own = {node: member} if (member := _member(node)) else {}
        for group in met:
            both = dict(sorted((group | own).items()))
            fits = len(both) <= _MOST_STEPS and sum(map(len, _ends(both))) <= nodes.MOST_OPERANDS
            if member and fits and _may_join(node, member, group):
                own = both
            else:
                yield group
        growing += [own] if own else []


def _target(group: _Group, inputs: Sequence[fx.Node], outputs: Sequence[fx.Node]) -> Chain:
    steps = {node: it.expression for node, it in group.items() if not it.reduction}
    leaves = [it for expression in steps.values() for it in _leaves(expression)]
    constants = [float(it).hex() for it in leaves if not isinstance(it, fx.Node)]
    places = {it: index for index, it in enumerate([*inputs, *constants, *steps])}

    def numbered(it: Any) -> Any:
        if isinstance(it, tuple):
            return it[0], *map(numbered, it[1:])
        return places[it if isinstance(it, fx.Node) else float(it).hex()]

    def output(node: fx.Node) -> Output:
        _, reduction, domain = group[node]
        return Output(places[domain], value(node).dtype, _order(node), reduction)

    return Chain(
        tuple(Step(numbered(it), DType.of_torch(value(node).dtype)) for node, it in steps.items()),
        tuple(constants),
        _order(next(iter(group.values())).domain),
        tuple(map(output, outputs)),
        nodes.as_function(nodes.extracted(list(group), inputs, outputs)),
        name=NAME,
    )


def _order(node: fx.Node) -> Shape:
    return nodes.memory_order(node) or ()


def _gains(group: _Group) -> bool:
    tensor = value(next(iter(group.values())).domain)
    elements, varies = internals.hint(tensor.numel()), not isinstance(tensor.numel(), int)
    return not device_of(tensor).slower_chain(elements, len(group), varies)


def join_chains(graph: fx.Graph) -> None:
    """Give each chain one kernel node."""
    found = []
    for group in filter(_gains, list(_groups(graph))):
        inputs, outputs = _ends(group)
        if outputs:
            with graph.inserting_before(max(group)):
                whole = graph.call_function(_target(group, inputs, outputs), tuple(inputs))
            found.append((group, whole, outputs))
    for group, whole, outputs in found:  # Only now, since the expressions name the old nodes.
        for index, output in enumerate(outputs):
            with graph.inserting_after(whole):
                part = graph.call_function(operator.getitem, (whole, index))
            part.meta = output.meta
            output.replace_all_uses_with(part)
        for node in reversed(group):
            graph.erase_node(node)
