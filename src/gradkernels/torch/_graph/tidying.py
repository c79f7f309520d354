"""Removing the steps of a functional graph that change no value, so that neighbours meet."""

from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from gradkernels.torch._graph import nodes
from gradkernels.torch._internals import suggests_channels_last

aten = torch.ops.aten

PADS = {
    aten.constant_pad_nd.default: "zeros",
    **{getattr(aten, f"replication_pad{rank}d").default: "replicate" for rank in (1, 2, 3)},
    **{getattr(aten, f"reflection_pad{rank}d").default: "reflect" for rank in (1, 2, 3)},
}
"""The mode of each padding operator. It takes a tensor and its pads, last axis first."""

PAD_GRADIENTS = {
    getattr(aten, f"{name}_pad{rank}d_backward").default: mode
    for name, mode in (("replication", "replicate"), ("reflection", "reflect"))
    for rank in (1, 2, 3)
}
"""The mode of each padding's gradient. It takes dy, the tensor and its pads."""

_VIEWS = aten.detach.default, aten.alias.default
_COPIES = aten.clone.default, aten._to_copy.default
_FACTORS = aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar


def _only_copies(node: fx.Node) -> bool:
    match node.target, *node.args[1:]:
        case target, *_ if target in _COPIES:
            return True
        case target, int(1) | float(1) if target in _FACTORS:
            return True
        case (target, [*pads], *_) | (target, _, [*pads]) if target in PADS | PAD_GRADIENTS:
            return all(type(pad) is int and pad == 0 for pad in pads)
    return False


def _is_whole(node: Any) -> bool:
    """Whether keeping the node keeps no more memory than a copy of it would take."""
    owner = nodes.value(nodes.base(node))
    return isinstance(owner, Tensor) and nodes.equal([owner.numel()], [nodes.value(node).numel()])


def _may_be_idle(pads: Any) -> bool:
    """Whether all pads may be zero, as in a U-Net, which pads by one where a size is odd."""
    return all(isinstance(pad, fx.Node) or pad == 0 for pad in pads)


def _is_sorted(axes: Any) -> bool:
    return list(axes) == list(range(len(axes)))


def _turn_into_padding(node: Any) -> None:
    """Make a slice's gradient a padding with zeros, which passes a layout on, and may be idle.

    The gradient is contiguous. A padding is too, unless it is of a channels-last tensor or by
    nothing: then it keeps dy's strides.
    """
    dy, sizes, axis, start, _, step = node.args
    numbers = sizes[axis], nodes.value(dy).shape[axis], start, step
    if not all(type(it) is int for it in numbers) or step != 1 or not nodes.is_for_kernels(dy):
        return
    size, length, *_ = numbers
    is_strided = size == length and not nodes.laid_alike(node, dy)
    if is_strided or suggests_channels_last(nodes.value(dy)) or nodes.is_seen_outside(node):
        return
    before = slice(start, None).indices(size)[0]
    pads = [0, 0] * (len(sizes) - 1 - axis % len(sizes)) + [before, size - before - length]
    node.target, node.args = aten.constant_pad_nd.default, (dy, pads)


def _is_idle(node: fx.Node, source: Any, trains: bool) -> bool:
    is_in_order = node.target is aten.permute.default and _is_sorted(node.args[1])
    if node.target in _VIEWS or is_in_order:
        return all(user.op != "output" for view in nodes.aliases(node) for user in view.users)
    if not (_only_copies(node) and nodes.laid_alike(node, source) and _is_whole(source)):
        return False
    if nodes.is_seen_outside(node):  # The caller must get memory that is its own.
        return len(source.users) == 1 and not (
            nodes.is_view(source) or nodes.is_seen_outside(source)
        )
    return nodes.may_stand_in(source, node, trains)


def pad(input: Tensor, pad: Any, mode: str = "constant", value: Any = None) -> Tensor:
    """`functional.pad` for a tracer, which alone would lose a volume's channels-last layout."""
    padded = functional.pad(input, pad, mode, value)
    is_lost = input.ndim == 5 and mode in ("reflect", "replicate") and suggests_channels_last(input)
    return padded.contiguous(memory_format=torch.channels_last_3d) if is_lost else padded


def _restores_layout(node: fx.Node, source: Any) -> bool:
    """Whether the node is the copy in `pad`, which is needless once the graph runs."""
    is_copy = node.target is aten.clone.default and nodes.is_last(node)
    if not (is_copy and PADS.get(source.target, "zeros") != "zeros" and len(source.users) == 1):
        return False
    return suggests_channels_last(nodes.value(source.args[0]))


def drop_idle_steps(graph: fx.Graph, trains: bool) -> None:
    """Remove copies, factors of one, and padding, slicing or permuting by nothing."""
    for node in list(graph.nodes):
        if node.op != "call_function" or not node.args or not nodes.is_for_kernels(node):
            continue
        source: Any = node.args[0]
        if node.target is aten.slice_backward.default:
            _turn_into_padding(node)
        if _restores_layout(node, source):
            source.meta["val"] = nodes.value(node)
        if _is_idle(node, source, trains):
            node.replace_all_uses_with(source)
            graph.erase_node(node)
        elif node.target in PADS | PAD_GRADIENTS and not nodes.is_seen_outside(node):
            place = 1 + (node.target in PAD_GRADIENTS)
            keeps_layout = nodes.is_last(node) is nodes.is_last(source) is not None
            if (
                _may_be_idle(node.args[place])
                and keeps_layout
                and nodes.may_stand_in(source, node, trains)
            ):
                node.target = nodes.PadIfNeeded(node.target, place)
