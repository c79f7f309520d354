"""Folding a convolution's neighbours into it: what it reads, and what is done to its result.

    prologue    pad(x), cat([x, appendix])
    epilogue    activation(y · scale + shift + residual)

The scale and the shift come from a batch norm in evaluation, or from one that is written out.

A result is folded only if nothing else reads it, a backward pass included. So no gradient changes.
"""

import operator
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from gradkernels._core.arguments import Shape
from gradkernels._ops.activations import activation_of
from gradkernels.torch._graph import internals, nodes, spelling
from gradkernels.torch._graph.nodes import value
from gradkernels.torch._graph.tidying import PAD_GRADIENTS, PADS
from gradkernels.torch._ops import activation as activations
from gradkernels.torch._ops.convolution.targets import FilterGradient, Forward, InputGradient

aten, ops = torch.ops.aten, torch.ops.gradkernels


def _in_order(pads: Any, rank: int) -> Shape | None:
    """PyTorch's pads, first axis first; None unless they are constants on spatial axes."""
    if not all(type(pad) is int for pad in pads) or any(pads[2 * rank :]):
        return None
    whole = [*pads, *[0] * 2 * rank]
    return tuple(whole[2 * axis + end] for axis in reversed(range(rank)) for end in (0, 1))


def _is_edge(part: Any, x: fx.Node, axis: int, start: int) -> bool:
    """Whether `part` is the first element of x along `axis`, or for a `start` of -1, the last."""
    match part.target, *part.args:
        case aten.slice.Tensor, source, int(dim), int(first), _ if source is x:
            return (dim % value(x).ndim, first) == (axis, start) and nodes.equal(
                [value(part).shape[axis]], [1]
            )
    return False


def _joined(node: fx.Node) -> tuple[list[Any], int]:
    """The parts of a concatenation, and its axis. No parts for any other node."""
    if node.target is not aten.cat.default:
        return [], 0
    parts, axis = (*node.args, 0)[:2]  # type: Any, Any
    form = value(node).dtype, value(node).ndim
    is_plain = all((value(part).dtype, value(part).ndim) == form for part in parts)
    return list(parts) if is_plain else [], axis % value(node).ndim


def _padding(node: fx.Node) -> tuple[Any, Shape, str] | None:
    """The tensor that the node pads, the pads and their mode."""
    rank, (parts, axis) = value(node).ndim - 2, _joined(node)
    if node.target in PADS and not any(node.args[2:]):
        pads = _in_order(node.args[1], rank)
        return (node.args[0], pads, PADS[node.target]) if pads and min(pads) >= 0 else None
    for place, x in enumerate(parts if axis > 1 else []):  # As causal video models replicate.
        before, after = parts[:place], parts[place + 1 :]
        if all(
            _is_edge(it, x, axis, start)
            for start, ends in ((0, before), (-1, after))
            for it in ends
        ):
            pads = (0, 0) * (axis - 2) + (len(before), len(after)) + (0, 0) * (rank + 1 - axis)
            return x, pads, "replicate"
    return None


def _only_slides(node: fx.Node) -> bool:
    """Whether the node is gone once all that read it have folded it."""
    kinds = Forward, FilterGradient, InputGradient
    return all(
        internals.only_reads_shape(user)
        or (isinstance(user.target, kinds) and user.args[0] is node)
        for user in node.users
    )


def _fold_source(node: Any, foldable: set[fx.Node], trains: bool) -> bool:
    """Fold what makes the node's x, and say whether that was done."""
    target, (source, appendix) = node.target, node.args[:2]
    if appendix is not None or source not in foldable:
        return False
    if padding := _padding(source):
        x, pads, mode = padding
        if isinstance(target, InputGradient):
            changed = None if target.growth else replace(target, growth=pads, growth_mode=mode)
        else:
            changed = target.after_padding(pads, mode)
        parts = [x, None]
    else:
        parts, axis = _joined(source)
        is_taken = len(parts) == 2 and axis > 0 and set(target.modes) == {"zeros"}
        changed = replace(target, axis=axis) if is_taken else None
    given = [part for part in parts if part is not None]
    if changed is None or not all(
        nodes.is_for_kernels(it) and nodes.may_stand_in(it, source, trains) for it in given
    ):
        return False
    node.target, node.args = changed, (*parts, *node.args[2:])
    return True


def _fold_cropping(node: Any, user: Any) -> None:
    """Fold into an input gradient the gradient of the padding before it."""
    target, rank = node.target, value(node).ndim - 2
    if user.target in PAD_GRADIENTS:
        pads, mode = _in_order(user.args[2], rank), PAD_GRADIENTS[user.target]
    elif user.target is aten.constant_pad_nd.default and (pads := _in_order(user.args[1], rank)):
        pads, mode = tuple(-pad for pad in pads), "zeros"
    else:
        return
    is_its_own = (pads, mode) == (target.growth, target.growth_mode) and user.args[0] is node
    if is_its_own and (changed := target.after_padding(pads, mode)):
        _absorb(user, node, replace(changed, growth=()), *node.args)


def _absorb(user: fx.Node, node: fx.Node, target: Any, *arguments: Any) -> fx.Node | None:
    """Let a changed convolution stand for its reader, if it can give that reader's layout."""
    if (is_last := nodes.is_last(user)) is None:
        return None
    new = nodes.replace(user, replace(target, channels_last=is_last), *arguments)
    if not node.users:
        node.graph.erase_node(node)
    return new


def _fold_batch_norm(node: Any, norm: Any) -> fx.Node | None:
    """Fold a batch norm in evaluation into the convolution before it."""
    given = spelling.arguments_of(norm) or {}
    result, *others = norm.users
    if given["running_mean"] is None or given["slopes"] is not None or given["x"] is not node:
        return None
    if others or result.target is not operator.getitem or result.args[1] != 0:
        return None
    if nodes.is_last(result) is None or given["data_format"].upper().endswith("C"):
        return None
    if not isinstance(given["eps"], float):
        return None
    activation = activation_of(given["activation"], given["slope"])
    vectors = [given[it] for it in ("running_mean", "running_variance", "gamma", "beta")]
    target = replace(node.target, activation=activation, eps=given["eps"])
    return _absorb(result, node, target, *node.args, *vectors)


def _for_each_channel(operand: Any, y: Any) -> bool:
    """Whether the operand is float32 like y, and has one value for each of its channels."""
    if not nodes.is_for_kernels(operand) or {value(it).dtype for it in (operand, y)} != {
        torch.float32
    }:
        return False
    shape, (_, channels, *spatial) = value(operand).shape, value(y).shape
    whole = [*[1] * (value(y).ndim - len(shape)), *shape]
    return nodes.equal(whole, [1, channels, *[1] * len(spatial)])


def _fold_vector(node: Any, user: Any, operand: Any) -> fx.Node | None:
    """Fold a factor for each channel, and then an addend, as a frozen batch norm has them."""
    if node.target.eps is not None:
        return None
    (scale, shift), zeros = node.args[5:] or (None, None), aten.zeros_like.default
    is_factor = user.target is aten.mul.Tensor and scale is None
    if not (is_factor or (user.target is aten.add.Tensor and shift and shift.target is zeros)):
        return None
    with node.graph.inserting_before(user):
        vector = node.graph.call_function(aten.view.default, (operand, [-1]))
        affine = (
            (vector, node.graph.call_function(zeros, (vector,))) if is_factor else (scale, vector)
        )
    for made in filter(None, affine):
        made.meta = {**user.meta, "val": value(operand).flatten()}
    return _absorb(user, node, node.target, *node.args[:5], *affine)


def _fold_reader(node: Any) -> fx.Node | None:
    """The forward that also does what the node's one reader does, if there is such."""
    (user, *others), (*factors, residual) = node.users, node.args[:5]
    if others or not node.target.activation.is_identity:
        return None
    if user.target is ops.norm.default and residual is None and not node.args[5:]:
        new = _fold_batch_norm(node, user)
        if new:
            node.graph.erase_node(user), node.graph.erase_node(node)
        return new
    if (activation := activations.of_node(user, node)) and not activation.function.learns_slopes:
        return _absorb(user, node, replace(node.target, activation=activation), *node.args)
    if user.target in (aten.add.Tensor, aten.mul.Tensor) and residual is None and not user.kwargs:
        other = user.args[user.args[0] is node]
        if other is not node and _for_each_channel(other, node):
            return _fold_vector(node, user, other)
        is_later = isinstance(other, fx.Node) and isinstance(other.target, Forward) and other > node
        if (
            user.target is aten.add.Tensor
            and other is not node
            and nodes.alike(other, node)
            and not (is_later and len(other.users) == 1)
        ):
            return _absorb(user, node, node.target, *factors, other, *node.args[5:])
    return None


def fold(graph: fx.Graph, trains: bool) -> None:
    """Fold prologues and epilogues into a graph's convolutions, which must have been lowered."""
    sliding = [
        it for it in graph.nodes if isinstance(it.target, (Forward, FilterGradient, InputGradient))
    ]
    while foldable := {node.args[0] for node in sliding if _only_slides(node.args[0])}:
        if not sum(_fold_source(node, foldable, trains) for node in sliding):
            break
        graph.eliminate_dead_code()
    for node in sliding:
        if isinstance(node.target, InputGradient) and len(node.users) == 1:
            _fold_cropping(node, *node.users)
        while isinstance(node.target, Forward) and (changed := _fold_reader(node)):
            node = changed
    graph.eliminate_dead_code()
