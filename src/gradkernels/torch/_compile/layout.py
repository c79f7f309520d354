"""Choosing channels-last for all of a graph's activations that can have it at no cost.

A convolution reads and writes either layout, and most other operators pass their input's on. So
convolutions cut the graph into *regions*, each of which has one layout. A region is turned if all
its activations come from convolutions, and nothing in it depends on strides. Any other keeps the
strides that tracing saw, and so do the graph's inputs and outputs.
"""

import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from gradkernels.torch._compile import internals, nodes
from gradkernels.torch._compile.convolving import FilterGradient, Sliding, bias_gradient
from gradkernels.torch._compile.nodes import value

aten, ops = torch.ops.aten, torch.ops.gradkernels

_FEWEST_CHANNELS = 8
"""With fewer, a position's channels do not fill a vector."""

_PASSING_ON = {
    *(aten.cat, aten.slice, aten.split, aten.split_with_sizes, aten.constant_pad_nd),
    *(aten._to_copy, aten.avg_pool2d, aten.avg_pool2d_backward),
    *(aten._prelu_kernel, aten.threshold_backward, aten.leaky_relu_backward),
    *(aten.silu, aten.silu_backward, aten.gelu_backward),
    *(
        getattr(aten, f"max_pool{rank}d_with_indices{end}")
        for rank in (2, 3)
        for end in ("", "_backward")
    ),
    *(
        getattr(ops, f"{name}{end}")
        for name in ("norm", "group_norm_swish", "resize")
        for end in ("", "_grad")
    ),
}
"""Besides those that PyTorch tags as pointwise."""


def _activations(node: fx.Node) -> bool:
    """Whether any of the node's values has a layout to speak of."""
    values = value(node) if isinstance(value(node), (tuple, list)) else [value(node)]
    sizes = [it.shape for it in values if isinstance(it, Tensor) and it.ndim in (4, 5)]
    return any(
        not (nodes.equal(it[1:2], [1]) or nodes.equal(it[2:], [1] * len(it[2:]))) for it in sizes
    )


def _passes_on(node: Any) -> bool:
    target, tags = node.target, getattr(node.target, "tags", ())
    if target is operator.getitem:
        return _passes_on(node.args[0])
    if node.kwargs.get("memory_format", torch.preserve_format) is not torch.preserve_format:
        return False
    if (
        isinstance(target, nodes.PadIfNeeded)
        or getattr(target, "overloadpacket", None) in _PASSING_ON
    ):
        return True
    return torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags


def _chooses(node: fx.Node) -> bool:
    return isinstance(node.target, Sliding) and not isinstance(node.target, FilterGradient)


def _reads_any(node: fx.Node) -> bool:
    if isinstance(node.target, Sliding) or node.target is bias_gradient:
        return True
    is_reduction = getattr(node.target, "overloadpacket", None) in (aten.sum, aten.mean, aten.amax)
    return internals.only_reads_shape(node) or (is_reduction and not _activations(node))


def _neighbours(node: fx.Node) -> Iterator[fx.Node]:
    if _passes_on(node):
        yield from filter(_activations, node.all_input_nodes)
    yield from (user for user in node.users if _passes_on(user) and _activations(user))


def _region(start: fx.Node) -> set[fx.Node]:
    found, waiting = {start}, [start]
    while waiting:
        fresh = set(_neighbours(waiting.pop())) - found
        found |= fresh
        waiting += fresh
    return found


def _may_turn(node: fx.Node) -> bool:
    if _chooses(node):
        has_source = internals.hint(value(node).shape[1]) >= _FEWEST_CHANNELS
    else:
        has_source = _passes_on(node)
    if isinstance(value(node), (tuple, list)) and not nodes.is_view(node):
        return has_source
    return has_source and all(
        _reads_any(it) or (_passes_on(it) and _activations(it)) for it in node.users
    )


def choose(graph: fx.Graph) -> None:
    """Tell each convolution its result's layout."""
    seen: set[fx.Node] = set()
    for start in graph.nodes:
        if start in seen or not (_chooses(start) and _activations(start)):
            continue
        seen |= (region := _region(start))
        if all(map(_may_turn, region)):
            for node in region:
                if isinstance(node.target, Sliding):
                    node.target = replace(node.target, channels_last=True)
