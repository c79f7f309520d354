"""Choosing channels-last for all of a graph's activations that can have it at no cost.

A `Kernel` node, such as a convolution, reads and writes either layout, and most other operators
pass their input's on. So kernel nodes cut the graph into *regions*, each of which has one layout. A
region becomes channels-last if all its activations come from kernel nodes or are broadcast, and
nothing in it reads strides. Any other keeps the strides that tracing saw, and so do the graph's
inputs and outputs.
"""

import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from gradkernels.torch._devices import device_of
from gradkernels.torch._graph import internals, nodes
from gradkernels.torch._graph.nodes import Kernel, value
from gradkernels.torch._ops.spellings import KEEPING_LAYOUT

aten = torch.ops.aten

_MOVES = (
    aten.cat,
    aten.slice,
    aten.split,
    aten.split_with_sizes,
    aten.constant_pad_nd,
    aten._to_copy,
)
"""The operators that only move values, and keep their input's layout."""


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
    packet = getattr(target, "overloadpacket", None)
    if isinstance(target, nodes.PadIfNeeded) or packet in _MOVES or packet in KEEPING_LAYOUT:
        return "3d" not in str(packet) or value(node.args[0]).ndim == 5  # Not without a batch.
    return torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags


def _chooses(node: fx.Node) -> bool:
    return isinstance(node.target, Kernel) and node.target.gives_activation


def _reads_any(node: fx.Node) -> bool:
    if isinstance(node.target, Kernel):
        return True
    is_reduction = getattr(node.target, "overloadpacket", None) in (aten.sum, aten.mean, aten.amax)
    reads_no_value = internals.only_reads_shape(node) or node.target is aten.new_empty.default
    return reads_no_value or (is_reduction and not _activations(node))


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


def _may_change(node: Any) -> bool:
    if _chooses(node):
        has_source = internals.hint(value(node).shape[1]) >= device_of(value(node)).fewest_channels
    else:
        is_broadcast = node.target is aten.expand.default and not _activations(node.args[0])
        has_source = _passes_on(node) or is_broadcast
    if isinstance(value(node), (tuple, list)) and not nodes.is_view(node):
        return has_source
    return has_source and all(
        _reads_any(it) or (_passes_on(it) and _activations(it)) for it in node.users
    )


def choose(graph: fx.Graph) -> None:
    """Tell each kernel node its result's layout."""
    seen: set[fx.Node] = set()
    for start in graph.nodes:
        if start in seen or not (_chooses(start) and _activations(start)):
            continue
        seen |= (region := _region(start))
        if all(map(_may_change, region)):
            for node in region:
                node.meta[nodes.MADE_LAST] = True
                if isinstance(node.target, Kernel):
                    node.target = replace(node.target, channels_last=True)
