"""Running each *stretch* of a graph, a run of nodes that the kernels take, as one native program.

A stretch is a replayer (`_core/replay.py`). Its route has all its nodes' plans, and one arena for
the arrays that only they read. A node that goes to PyTorch after all cuts it in two. Under a
profiler the nodes run one by one, each with a replayer of its own.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from gradkernels._core.recording import MOST_ARRAYS, Recorder
from gradkernels.torch import _internals, _pool, _route
from gradkernels.torch._compile.binding import Bound
from gradkernels.torch._graph import internals, nodes
from gradkernels.torch._graph.nodes import equal, is_view, value

Nodes = Sequence[fx.Node]

_MOST_NODES = MOST_ARRAYS // nodes.MOST_OPERANDS
"""The most kernel nodes of a stretch."""

_MOST_HELD_BYTES = 8 << 20
"""The bytes of inputs that a stretch may keep alive past their last reader."""

_RESHAPES = "view", "_unsafe_view", "permute", "t", "transpose", "squeeze", "unsqueeze", "expand"
"""The views that start where their tensor does. In a route they cost nothing."""


def _replayer(function: Callable[..., Any], is_stretch: bool) -> Callable[..., Any]:
    """A replayer that takes its memory from the pool of the call, if that has one."""

    def with_pool(recorder: Recorder, /, *args: Any, **kwargs: Any) -> Any:
        if pool := _pool.current.pool:
            recorder.maker = pool.maker
        if pool and is_stretch:
            recorder.keep = lambda key, size: pool.filters.item((function, key), size)
        return function(recorder, *args, **kwargs)

    probes = _pool.current_number, _internals.is_profiling
    return _route.replayer(with_pool, *probes, waits=is_stretch)


@functools.lru_cache(maxsize=256)  # Layers that are alike then share their routes.
def _alone(bound: Bound) -> Callable[..., Any]:
    """A node's target outside a stretch: a replayer of its own, and an event in a profile."""
    replayed, event = _replayer(bound.run, False), f"gradkernels::{bound.name}"

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with _internals.profiled(event):
            return replayed(*args, **kwargs)

    return kernel


def _tensors(values: Any) -> Iterator[Tensor]:
    for it in values:
        yield from _tensors(it) if isinstance(it, tuple) else [it] * isinstance(it, Tensor)


class _Stretch:
    """The nodes of a stretch, as a graph of their own."""

    def __init__(self, members: Nodes, inputs: Nodes, outputs: Nodes) -> None:
        self._nodes = list(nodes.extracted(members, inputs, outputs).nodes)
        self._parts = self._nodes[len(inputs) : -1], self._nodes[: len(inputs)]
        self._without = functools.cache(self._cut)

    def _cut(self, outside: fx.Node | None) -> Callable[..., Any]:
        """The stretch with one node outside it; or, for None, with all outside."""
        graph = nodes.extracted(*self._parts, self._nodes[-1].args[0])
        for node, copy in zip(self._nodes, graph.nodes, strict=True):
            if isinstance(node.target, Bound) and outside in (None, node):
                copy.target = _alone(node.target)
        join(graph)
        return fx.GraphModule(torch.nn.Module(), graph).forward

    def run(self, recorder: Recorder, *inputs: Any) -> Any:
        """The function of the stretch's replayer."""
        if recorder.is_recording and not _internals.is_profiling():
            results, obstacle = self._recorded(recorder, inputs)
        else:
            results, obstacle = self._without(None)(*inputs), None
        recorder.fall_back(self._without(obstacle))
        return results

    def _recorded(self, recorder: Recorder, inputs: Sequence[Any]) -> tuple[Any, fx.Node | None]:
        """The results, and the first node that could not be recorded.

        The nodes run in turn, and each value is let go after its last reader.
        """
        values, obstacle = dict(zip(self._nodes, inputs, strict=False)), None
        for node in self._parts[0]:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if isinstance(node.target, Bound):
                recorder.keep_only(list(_tensors(values.values())))
                values[node] = node.target.run(recorder, *args, **kwargs)
                obstacle = obstacle or (None if recorder.is_recording else node)
            else:
                values[node] = node.target(*args, **kwargs)
            for read in (node, *node.all_input_nodes):
                if max(read.users, default=node) is node:
                    del values[read]
        return tuple(values[it] for it in self._nodes[-1].args[0]), obstacle


def _may_go_first(node: fx.Node, members: Nodes) -> bool:
    """Whether a step of PyTorch's may go before a stretch: a pure one, for a view or a vector."""
    long_axes = [it for it in getattr(value(node), "shape", (0, 0)) if not equal([it], [1])]
    is_small = isinstance(value(node), (int, torch.SymInt)) or len(long_axes) < 2 or is_view(node)
    is_pure = node.op == "get_attr" or not (internals.writes(node) or internals.is_foreign(node))
    return is_small and is_pure and not any(it in members for it in node.all_input_nodes)


def _reshapes(node: fx.Node) -> bool:
    return internals.aten_name(node.target).partition(".")[0] in _RESHAPES


def _is_full(members: Nodes) -> bool:
    """Whether a stretch has all the kernels that it can take, or holds too much memory.

    A stretch's inputs are freed at its end. So a long one would keep a backward pass's saved
    tensors alive after their last reader.
    """
    read = {source for member in members for source in member.all_input_nodes}
    spent = (value(it) for it in read.difference(members) if max(it.users) <= max(members))
    held = sum(internals.hint(it.numel()) * it.element_size() for it in _tensors(spent))
    kernels = sum(isinstance(it.target, Bound) for it in members)
    return kernels == _MOST_NODES or held > _MOST_HELD_BYTES


def _stretches(graph: fx.Graph) -> Iterator[list[fx.Node]]:
    """The nodes of each stretch. Small steps of PyTorch's that would cut one move before it."""
    members: list[fx.Node] = []
    for node in list(graph.nodes):
        if isinstance(node.target, Bound):
            if _is_full(members):
                yield members
                members = []
            members += [node, *(it for it in node.users if it.target is operator.getitem)]
        elif not members or node in members:
            continue
        elif _reshapes(node) and node.args[0] in members:
            members.append(node)
        elif node.op != "output" and _may_go_first(node, members):
            members[0].prepend(node)
        else:
            yield members
            members = []


def join(graph: fx.Graph) -> None:
    """Replace each stretch by one node. The graph is then only fit to run.

    A stretch returns whole arrays. So a view that is read outside it is made there again.
    """
    for members in list(_stretches(graph)):
        read = (source for member in members for source in member.all_input_nodes)
        inputs = [it for it in dict.fromkeys(read) if it not in members]
        inside, outputs = set(members), list[fx.Node]()
        for member in reversed(members):
            if not inside.issuperset(member.users):
                inside.remove(member) if _reshapes(member) else outputs.insert(0, member)
        target = functools.partial(_replayer(_Stretch(members, inputs, outputs).run, True))
        target.__name__ = "stretch"  # type: ignore[attr-defined]
        with graph.inserting_before(members[0]):
            whole = graph.call_function(target, tuple(inputs))
            for index, output in enumerate(outputs):
                part = graph.call_function(operator.getitem, (whole, index))
                output.replace_all_uses_with(part, lambda user: user not in inside)  # noqa: B023
        for member in filter(inside.__contains__, reversed(members)):
            graph.erase_node(member)
