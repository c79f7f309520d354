"""`torch.compile(model, backend="gradkernels")`, which PyTorch finds by its entry point.

The operators' own passes run first on Dynamo's graph, where a fused operator brings its gradient
along, and then on the functional graph that AOTAutograd makes of that. In the end each node
calls a kernel, or PyTorch. A graph with tensors on a GPU goes to Inductor after the first passes.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from gradkernels._core.errors import invalid
from gradkernels.torch import _pool
from gradkernels.torch._compile import binding, internals, layout, reuse, stretches
from gradkernels.torch._devices import device_of
from gradkernels.torch._devices.cpu import obstacle
from gradkernels.torch._graph import motion, nodes, tidying
from gradkernels.torch._graph.internals import by_inductor
from gradkernels.torch._ops.spellings import (
    AFTER_AUTOGRAD,
    BEFORE_AUTOGRAD,
    BEFORE_RUNNING,
    IN_GRAPHS,
)

_SUBSTITUTES = IN_GRAPHS | dict.fromkeys([functional.pad, torch._C._nn.pad], tidying.pad)

_CALLERS = "invoke_subgraph", "cond", "while_loop", "scan", "map_impl"
"""Operators that simply call their graphs. Flexible attention, for one, runs its own under vmap."""

_LAZY = torch.ops.aten._efficientzerotensor.default, torch.ops.aten._neg_view.default
"""The operators that give tensors whose values are not those in their memory."""


def _prepare(module: fx.GraphModule) -> None:
    """Run the passes on a graph of Dynamo's."""
    for node in filter(nodes.is_for_kernels, module.graph.nodes):
        node.target = _SUBSTITUTES.get(node.target, node.target)
    for change in BEFORE_AUTOGRAD:
        change(module.graph)
    module.recompile()


def _rewrite(module: fx.GraphModule, trains: bool = True) -> None:
    """Run the passes on the graph of a forward and its backward together, or else of inference."""
    tidying.drop_idle_steps(module.graph, trains)
    for change in AFTER_AUTOGRAD:
        change(module.graph, trains)
    layout.choose(module.graph)


def _regions(module: fx.GraphModule) -> dict[str, fx.GraphModule]:
    """The graphs within a graph that run on tensors like those that tracing saw, by name."""
    return {
        str(node.target): part
        for node in module.graph.find_nodes(op="get_attr")
        if isinstance(part := getattr(module, str(node.target), None), fx.GraphModule)
        and all(getattr(user.target, "__name__", "") in _CALLERS for user in node.users)
    }


def _graphs(module: fx.GraphModule) -> list[fx.GraphModule]:
    return [module, *(it for part in _regions(module).values() for it in _graphs(part))]


def _bound(module: fx.GraphModule) -> fx.GraphModule:
    """A copy of the graph, and of those within it, that is only fit to run."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for change in *BEFORE_RUNNING, reuse.work_in_place, binding.bind, stretches.join:
        change(graph)
    twin = fx.GraphModule(module, graph)
    for name, part in _regions(twin).items():
        setattr(twin, name, _bound(part))
    return twin


def _runnable(module: fx.GraphModule, is_guarded: bool) -> Callable[..., Any]:
    """The graph on the kernels. A run with tensors that they cannot read stays with PyTorch.

    If Dynamo's guards hold the inputs' classes and dispatch keys fixed, one look at them suffices.
    """
    if any(node.target in _LAZY for part in _graphs(module) for node in part.graph.nodes):
        return internals.boxed(module)
    direct, are_plain = internals.boxed(_bound(module)), False

    @functools.wraps(direct)
    def run(arguments: list[Any]) -> Any:
        nonlocal are_plain
        if internals.is_watched() or not (are_plain or internals.are_plain(arguments)):
            return module(*arguments)
        are_plain = is_guarded
        return direct(arguments)

    return run


def _for_inference(module: fx.GraphModule) -> Callable[..., Any]:
    for part in _graphs(module):
        _rewrite(part, trains=False)
        part.recompile()
    run, pools = _runnable(module, True), _pool.Pools.shared()

    @functools.wraps(run)
    def with_pool(arguments: list[Any]) -> Any:
        with pools.borrowed():
            return run(arguments)

    return with_pool


def backend(module: fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """Compile one of Dynamo's graphs. `mode` and `options` are Inductor's, for a GPU."""
    values = map(nodes.value, module.graph.nodes)
    devices = {device_of(it) for it in values if isinstance(it, Tensor)}
    is_inductors = any(it.has_inductor() for it in devices)
    if (options := settings.get("options")) and not is_inductors:
        raise invalid("options", options, "be None, since this back end has none on the CPU")
    for part in () if obstacle() else module.modules():
        if isinstance(part, fx.GraphModule) and motion.can_be_read(part.graph):
            _prepare(part)
    if is_inductors:
        return by_inductor(module, inputs, settings.get("mode"), options)
    if obstacle():
        return module.forward
    return internals.differentiated(module, inputs, _rewrite, _runnable, _for_inference)
