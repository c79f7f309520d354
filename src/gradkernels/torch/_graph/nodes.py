"""Questions about a graph's nodes that several passes ask."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, fx

from gradkernels._core.recording import Recorder
from gradkernels.torch._devices import device_of
from gradkernels.torch._graph import internals
from gradkernels.torch._tensors import KERNEL_TYPES

MOST_OPERANDS = 12
"""The most arguments and results that a kernel node has together."""

MADE_LAST = "made channels-last"
"""The key in a node's `meta` that is set if the back end has changed its layout."""

_SEEING_OFFSETS = "as_strided", "view_as_complex", "view.dtype", "sym_storage_offset"
"""The operators that can tell where in its storage a tensor starts."""


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """The target of a node that the kernels run. It reads activations in either layout.

    Calling it computes the same with PyTorch's operators. That is what a later tracer sees, such as
    compiled autograd's.
    """

    name: str
    """The name of ATen's operator, under which `report` counts the node."""
    channels_last: bool = False
    """Whether the result is to be channels-last."""
    gives_activation: ClassVar[bool] = True
    """Whether the result is an activation, whose layout the back end may choose."""

    @property
    def __name__(self) -> str:
        """The name by which a graph's code calls the target."""
        return self.name

    def __call__(self, *arguments: Any) -> Tensor:
        raise NotImplementedError

    def run(self, recorder: Recorder, *arguments: Any) -> Any:
        """The result by the kernels."""
        raise NotImplementedError


@dataclass(frozen=True)
class PadIfNeeded:
    """The target of a node whose pads vary. Where all are zero, it gives its first argument."""

    pad: Any
    place: int
    """The index of the pads among the arguments."""
    __name__ = "pad_if_needed"

    def __call__(self, *arguments: Any) -> Any:
        return self.pad(*arguments) if any(arguments[self.place]) else arguments[0]


def value(node: Any) -> Any:
    """What tracing saw in a node's place: a tensor without memory, mostly. A constant is itself."""
    if isinstance(node, fx.Node):
        return node.meta.get("val", node.meta.get("example_value"))
    return node


def is_for_kernels(node: Any, or_gpu: bool = False) -> bool:
    """Whether the node is a plain tensor of a kernel's type and of a foreseeable size.

    It must be on the CPU, or with `or_gpu` perhaps on a GPU.
    """
    tensor = value(node)
    if not (internals.is_plain_fake(tensor) and tensor.dtype in KERNEL_TYPES):
        return False
    is_served = or_gpu if device_of(tensor).is_gpu else tensor.is_cpu
    return is_served and all(map(internals.hint, tensor.shape))


def equal(a: Any, b: Any) -> bool:
    """Whether two lists of sizes are the same for every input that the graph serves."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # It imports SymPy.

    return len(a) == len(b) and all(
        statically_known_true(x == y) for x, y in zip(a, b, strict=True)
    )


def alike(a: Any, b: Any) -> bool:
    """Whether two nodes are tensors of one shape, type and device."""
    x, y = value(a), value(b)
    if not (isinstance(x, Tensor) and isinstance(y, Tensor)):
        return False
    return (x.dtype, x.device, x.layout) == (y.dtype, y.device, y.layout) and equal(
        x.shape, y.shape
    )


def laid_alike(a: Any, b: Any) -> bool:
    """Whether two nodes are `alike`, and have the same strides too."""
    return alike(a, b) and equal(value(a).stride(), value(b).stride())


def _is_dense(tensor: Tensor, order: Sequence[int]) -> bool:
    step = 1
    for size, stride in ((tensor.shape[axis], tensor.stride(axis)) for axis in reversed(order)):
        if not (equal([size], [1]) or equal([stride], [step])):
            return False
        step = step * size
    return True


def is_last(node: Any) -> bool | None:
    """Whether tracing saw an activation channels-last or contiguous; None if it was neither."""
    tensor, rank = value(node), value(node).ndim
    if _is_dense(tensor, range(rank)):
        return False
    return _is_dense(tensor, [0, *range(2, rank), 1]) or None


def dense_strides(shape: Sequence[Any], order: Sequence[int]) -> list[Any]:
    """The strides of a tensor without gaps whose axes lie in `order`, the outermost first."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * shape[axis]
    return strides


def memory_order(node: fx.Node) -> tuple[int, ...] | None:
    """The order for which a node's tensor has `dense_strides` when the graph runs, if it has."""
    tensor, hint = value(node), internals.hint
    if node.meta.get(MADE_LAST):
        return 0, *range(2, tensor.ndim), 1
    keys = [(-hint(tensor.stride(it)), -hint(size)) for it, size in enumerate(tensor.shape)]
    order = tuple(sorted(range(tensor.ndim), key=keys.__getitem__))
    return order if equal(dense_strides(tensor.shape, order), tensor.stride()) else None


def is_view(node: fx.Node) -> bool:
    """Whether the node may share the memory of its first argument."""
    if node.target is operator.getitem:
        return isinstance(source := node.args[0], fx.Node) and is_view(source)
    return isinstance(node.target, PadIfNeeded) or internals.aliases(node.target)


def base(node: Any) -> Any:
    """The node whose memory this one is a view of, or else itself."""
    return base(node.args[0]) if isinstance(node, fx.Node) and is_view(node) else node


def aliases(node: fx.Node) -> Iterator[fx.Node]:
    """The node and all its views."""
    yield node
    for user in node.users:
        if is_view(user) and user.args[0] is node:
            yield from aliases(user)


def _readers(node: fx.Node) -> list[fx.Node]:
    return [user for alias in aliases(node) for user in alias.users]


def _takes_away(user: fx.Node) -> bool:
    """Whether the memory that `user` is given may outlive the graph, as after `buffer.data = x`."""
    only_copies = user.target is torch.ops.aten.copy_.default
    return (
        user.op == "output"
        or internals.is_foreign(user)
        or (internals.writes(user) and not only_copies)
    )


def is_seen_outside(node: fx.Node) -> bool:
    """Whether the node's memory comes from outside the graph, or goes there."""
    maker = owner = base(node)
    if maker.target is operator.getitem:
        maker = maker.args[0]
    is_own = maker.op == "call_function" and not internals.is_foreign(maker)
    return not is_own or any(map(_takes_away, _readers(owner)))


def may_stand_in(source: fx.Node, copy: fx.Node, trains: bool) -> bool:
    """Whether the readers of a copy may read its source instead.

    Not if the source may have changed by then. In training that is whenever the caller can reach
    it, since it may be saved for the backward pass. Otherwise it is once the graph has written to
    any of its inputs, which may share their memory.
    """
    if any(internals.aten_name(it.target).startswith(_SEEING_OFFSETS) for it in _readers(copy)):
        return False
    if not is_seen_outside(source):
        return True
    node = last = max(_readers(copy), default=copy)
    while not trains and source < node <= last:
        if internals.writes(node) or internals.is_foreign(node):
            return False
        node = node.prev
    return not trains


def extracted(
    members: Sequence[fx.Node], inputs: Sequence[fx.Node], outputs: Sequence[fx.Node]
) -> fx.Graph:
    """A copy of some nodes as a graph of their own, without what tracing noted."""
    graph = fx.Graph()
    copies = {it: graph.placeholder(it.name) for it in inputs}
    for member in members:
        copies[member] = graph.node_copy(member, copies.__getitem__)
        copies[member].meta = {}
    graph.output(tuple(copies[it] for it in outputs))
    return graph


def as_function(graph: fx.Graph) -> Callable[..., Any]:
    """The function that runs a graph. Its code is generated when it is first called."""
    module = functools.cache(lambda: fx.GraphModule(torch.nn.Module(), graph))
    return lambda *arguments: module().forward(*arguments)


def replace(old: fx.Node, target: Any, *arguments: Any) -> fx.Node:
    """Put a new call in a node's place. It inherits what tracing noted there."""
    with old.graph.inserting_before(old):
        new = old.graph.call_function(target, arguments)
    new.meta = dict(old.meta)
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)
    return new
