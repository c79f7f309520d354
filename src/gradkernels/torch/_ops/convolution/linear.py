"""Matrix products in compiled graphs, as pointwise convolutions: a linear layer and its gradients.

The left matrix's rows are the positions, and the right one is the filter. The bias, a residual and
an activation are the convolution's epilogue, even where views stand between them and the product.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from gradkernels._core.recording import Recorder
from gradkernels._ops.activations import Activation
from gradkernels._ops.convolution import graphed
from gradkernels._ops.convolution.problem import Attributes
from gradkernels.torch import _internals, _report
from gradkernels.torch._devices import device_of
from gradkernels.torch._graph import internals, nodes
from gradkernels.torch._graph.nodes import Kernel, value
from gradkernels.torch._ops import activation as activations

aten = torch.ops.aten

_VIEWS = aten.view.default, aten._unsafe_view.default


def _is_by_columns(matrix: Tensor) -> bool:
    """Whether a matrix is stored transposed, as a linear layer's weight is on the right."""
    return internals.hint(matrix.stride(0)) < internals.hint(matrix.stride(1))


def _pointwise(filter_format: str) -> Attributes:
    return Attributes((1, 1, 1), (0, 0), (1, 1, 1), 1, "NWC", filter_format)


@dataclass(frozen=True)
class Product(Kernel):
    """activation(left × right + bias + residual), of those four. The residual has any shape."""

    gives_activation = False

    activation: Activation = Activation()  # noqa: RUF009

    def __call__(self, *arguments: Any) -> Tensor:
        left, right, bias, residual = arguments
        y = left @ right if bias is None else torch.addmm(bias, left, right)
        y = y if residual is None else y + residual.view(y.shape)
        activated: Tensor = activations.stock(self.activation, y)
        return activated

    def run(self, recorder: Recorder, *arguments: Any) -> Any:
        left, right, bias, residual = arguments
        shape = left.shape[0], right.shape[1]
        is_bare = bias is None and residual is None and self.activation.is_identity
        if is_bare and _is_by_columns(left):  # It sums over rows, as for a weight.
            x, dy = right[None], left.t()[None]
            call = graphed.filter_gradient([x], 2, (shape[0], 1, shape[1]), dy, _pointwise("NWC"))
            return _internals.reshaped(recorder.run(call, False, left.dtype), shape)
        is_weight = _is_by_columns(right)
        filter, order = (right.t()[:, None], "NWC") if is_weight else (right[None], "WCN")
        terms = bias, residual if residual is None else residual.view(1, *shape)
        call = graphed.forward([left[None]], 2, filter, _pointwise(order), self.activation, *terms)
        return _internals.reshaped(recorder.run(call, True, left.dtype), shape)


def _lowered(node: Any) -> fx.Node | None:
    """The node of a `Product` in the place of ATen's, if the kernels take that."""
    bias, left, right = (None, *node.args)[-3:]
    given = [it for it in (node, left, right, bias) if it is not None]
    if node.kwargs or not all(map(nodes.is_for_kernels, given)):
        return None
    if len({value(it).dtype for it in given}) > 1 or nodes.is_last(node) is not False:
        return None
    if bias is not None and not nodes.equal(value(bias).shape, value(node).shape[1:]):
        return None
    sizes = [internals.hint(it) for it in (*value(left).shape, value(right).shape[1])]
    if device_of(value(left)).slower_product(value(left), sizes, _is_by_columns(value(right))):
        return None
    return nodes.replace(node, Product(name="linear"), left, right, bias, None)


def _fold_reader(node: Any) -> bool:
    """Fold what alone reads the product or a view of it, and say whether that was done."""
    views = [node]
    while len(views[-1].users) == 1 and (user := next(iter(views[-1].users))).target in _VIEWS:
        views.append(user)
    seen = views[-1]
    if len(seen.users) != 1 or not node.target.activation.is_identity:
        return False
    if not nodes.laid_alike(user, seen):
        return False
    if (activation := activations.of_node(user, seen)) and not activation.function.learns_slopes:
        node.target = replace(node.target, activation=activation)
    elif user.target is aten.add.Tensor and node.args[3] is None and not user.kwargs:
        if (other := user.args[user.args[0] is seen]) is seen or not nodes.laid_alike(other, seen):
            return False
        if not all(nodes.may_stand_in(it, user, False) for it in node.all_input_nodes):
            return False
        node.update_arg(3, other)
        for moved in views:  # The residual may be made later than the product was.
            user.prepend(moved)
    else:
        return False
    if seen is not node:  # The reader's result was no view to autograd, so it may change in place.
        seen.target = aten._unsafe_view.default
    user.replace_all_uses_with(seen)
    node.graph.erase_node(user)
    return True


def lower(graph: fx.Graph, trains: bool) -> None:
    """Replace ATen's matrix products by ours, and fold their readers in."""
    found = [it for it in graph.nodes if it.target in (aten.mm.default, aten.addmm.default)]
    for node in filter(None, map(_lowered, found)):
        while _fold_reader(node):
            pass


_report.operators.add("linear")
