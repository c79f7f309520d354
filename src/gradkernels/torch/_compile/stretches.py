"""Running each *stretch* of a graph, a run of nodes that the kernels take, as one native program.

A stretch is a replayer (`_core/replay.py`). Its route has all its nodes' plans, and one arena for the
arrays that only they read. Where a node goes to PyTorch, and under a profiler, the nodes run one by
one instead, each with a replayer of its own.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from gradkernels._core.replay import MOST_ARRAYS, Recorder
from gradkernels.torch import _internals, _pool, _route
from gradkernels.torch._compile.binding import Bound
from gradkernels.torch._graph import internals
from gradkernels.torch._graph.nodes import value

_MOST_NODES = MOST_ARRAYS // 12
"""The most kernel nodes of a stretch. None has more than twelve arguments and results."""


def _replayer(function: Callable[..., Any]) -> Callable[..., Any]:
    """A replayer that takes its memory from the pool of the call, if that has one."""

    def with_pool(recorder: Recorder, /, *args: Any, **kwargs: Any) -> Any:
        if pool := _pool.current.pool:
            recorder.maker, recorder.keep = (
                pool.maker,
                lambda key, size: pool.filters.item((function, key), size),
            )
        return function(recorder, *args, **kwargs)

    return _route.replayer(
        with_pool, functools.partial(getattr, _pool.current, "pool"), _internals.is_profiling
    )


def _tensors(values: Any) -> Iterator[Tensor]:
    for it in values:
        yield from _tensors(it) if isinstance(it, tuple) else [it] * isinstance(it, Tensor)


class _Stretch:
    """The nodes of a stretch, as a graph of their own."""

    def __init__(
        self, members: Sequence[fx.Node], inputs: Sequence[fx.Node], outputs: Sequence[fx.Node]
    ) -> None:
        graph = fx.Graph()
        copies = {it: graph.placeholder(it.name) for it in inputs}
        for member in members:
            copies[member] = graph.node_copy(member, copies.__getitem__)
            copies[member].meta = {}
        graph.output(tuple(copies[it] for it in outputs))
        self._nodes = list(graph.nodes)
        self._alone = {
            it: _replayer(it.target.run) for it in self._nodes if isinstance(it.target, Bound)
        }

    def _walk(self, inputs: Sequence[Any], run: Callable[..., Any]) -> Any:
        """Run the nodes in turn. `run` takes a kernel node, the live values and its arguments."""
        values = dict(zip(self._nodes, inputs, strict=False))
        for node in self._nodes[len(inputs) : -1]:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = (
                run(node, values, args, kwargs) if node in self._alone else operator.getitem(*args)
            )
            del args, kwargs
            for read in (node, *node.all_input_nodes):
                if max(read.users, default=node) is node:
                    del values[read]
        return tuple(values[it] for it in self._nodes[-1].args[0])

    def one_by_one(self, *inputs: Any) -> Any:
        def run(node: Any, values: Any, args: Any, kwargs: Any) -> Any:
            with _internals.profiled(f"gradkernels::{node.target.__name__}"):
                return self._alone[node](*args, **kwargs)

        return self._walk(inputs, run)

    def recorded(self, recorder: Recorder, *inputs: Any) -> Any:
        def run(node: Any, values: Any, args: Any, kwargs: Any) -> Any:
            recorder.keep_only(list(_tensors(values.values())))
            return node.target.run(recorder, *args, **kwargs)

        results = self.one_by_one(*inputs) if _internals.is_profiling() else self._walk(inputs, run)
        recorder.fall_back(self.one_by_one, None)
        return results


def _may_go_first(node: fx.Node, members: Sequence[fx.Node]) -> bool:
    """Whether a step that PyTorch runs may move before a stretch: it is small, pure and apart."""
    is_small = isinstance(value(node), (int, torch.SymInt)) or getattr(value(node), "ndim", 2) < 2
    is_pure = node.op == "get_attr" or not (internals.writes(node) or internals.is_foreign(node))
    return is_small and is_pure and not any(it in members for it in node.all_input_nodes)


def _stretches(graph: fx.Graph) -> Iterator[list[fx.Node]]:
    members: list[fx.Node] = []
    for node in list(graph.nodes):
        is_full = sum(isinstance(it.target, Bound) for it in members) == _MOST_NODES
        if isinstance(node.target, Bound) and not is_full:
            members += [node, *(it for it in node.users if it.target is operator.getitem)]
        elif not members or node in members:
            continue
        elif node.op != "output" and _may_go_first(node, members):
            members[0].prepend(node)
        else:
            yield members
            is_bound = isinstance(node.target, Bound)
            members = [node, *(it for it in node.users if it.target is operator.getitem)] * is_bound


def join(graph: fx.Graph) -> None:
    """Replace each stretch by one node. The graph is then only fit to run."""
    for members in list(_stretches(graph)):
        read = (source for member in members for source in member.all_input_nodes)
        inputs = [it for it in dict.fromkeys(read) if it not in members]
        outputs = [it for it in members if any(user not in members for user in it.users)]
        target = functools.partial(_replayer(_Stretch(members, inputs, outputs).recorded))
        target.__name__ = "stretch"  # type: ignore[attr-defined]
        with graph.inserting_before(members[0]):
            whole = graph.call_function(target, tuple(inputs))
            for index, output in enumerate(outputs):
                part = graph.call_function(operator.getitem, (whole, index))
                output.replace_all_uses_with(part, lambda user: user not in members)  # noqa: B023
        for member in reversed(members):
            graph.erase_node(member)
