"""Following a norm's result through the steps that its kernel can take over."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from gradkernels.torch._compile import nodes
from gradkernels.torch._compile.motion import returns_its_input
from gradkernels.torch._compile.nodes import value
from gradkernels.torch._compile.spelling import Step, step_of

_LARGEST_SLOPE = 1e15


class Link(NamedTuple):
    """A step after a norm: a factor, an addend, an activation, or None if it does nothing."""

    name: str | None
    operand: Any
    nodes: list[fx.Node]
    """The last of them has the step's result."""


def follow_changes(node: fx.Node) -> fx.Node:
    """Where a step changes the node in place, let later readers read that step. Gives the node."""
    first = min(node.users, default=None)
    if first and value(first) is value(node):
        node.replace_all_uses_with(first, lambda user: user is not first)
    return node


def other_factor(step: Step, known: Any) -> Any:
    """The second operand of a product or a sum that has `known` on either side; else None."""
    operands = [step.input, step.options.get("other")]
    return operands[operands[0] is known] if operands.count(known) == 1 else None


def is_number(operand: Any) -> bool:
    """Whether it is a constant of moderate size."""
    return type(operand) in (int, float) and abs(operand) < _LARGEST_SLOPE


def _is_per_channel(operand: Any, z: Tensor, axis: int) -> bool:
    """Whether it is one number, or has one for each place along `axis` of z."""
    if is_number(operand) or isinstance(value(operand), (torch.SymFloat, torch.SymInt)):
        return True
    if not nodes.is_for_kernels(operand) or (rank := value(operand).ndim) > z.ndim:
        return False
    sizes, ones = [*[1] * (z.ndim - rank), *value(operand).shape], [1] * z.ndim
    along = [*ones[:axis], z.shape[axis], *ones[axis + 1 :]]
    return nodes.equal(sizes, ones) or nodes.equal(sizes, along)


def _swish(z: fx.Node, first: fx.Node, product: fx.Node) -> Link | None:
    """z * sigmoid(z), or z * sigmoid(s * z)."""
    gate: Any = other_factor(step_of(product), z) if step_of(product).name == "mul" else None
    if step_of(gate).name != "sigmoid" or len(gate.users) > 1:
        return None
    if gate is first:
        return Link("swish", 1.0, [gate, product])
    scale: Any = other_factor(step_of(first), z) if step_of(first).name == "mul" else None
    is_scaled = step_of(gate).input is first and len(first.users) == 1 and is_number(scale)
    return Link("swish", float(scale), [first, gate, product]) if is_scaled else None


def _single(z: fx.Node, node: fx.Node, axis: int | None) -> tuple[str | None, Any] | None:
    step = step_of(node)
    if returns_its_input(node) and value(node) is not value(z):  # As in `total += z`.
        return None
    if step.name in ("mul", "add"):
        operand = other_factor(step, z)
        fits = axis is not None and _is_per_channel(operand, value(z), axis)
        return (step.name, operand) if fits else None
    if step.input is not z:
        return None
    match step.name, *step.options.values():
        case ("to",) | ("dropout", 0, _) | ("dropout", _, False):
            return None, None
        case ("relu",) | ("clamp", 0, None) if step.name == "relu" or not value(node).requires_grad:
            return "relu", None  # A clamp has another gradient at zero.
        case "leaky_relu", slope if is_number(slope):
            return "leaky_relu", float(slope)
        case "prelu", weight if nodes.is_for_kernels(weight) and (
            axis == 1 or value(weight).numel() == 1
        ):
            return "prelu", weight
        case "gelu", "none":
            return "gelu", None
        case ("silu",):
            return "swish", 1.0
        case "dropout", _, True:
            return "dropout", None
    return None


def link_after(z: fx.Node, axis: int | None) -> Link | None:
    """The step that alone reads z, if it is one of these. Parameters lie along `axis`."""
    match sorted(z.users):
        case [node] if nodes.is_for_kernels(node) and (found := _single(z, node, axis)):
            return Link(*found, [node])
        case [first, product]:
            return _swish(z, first, product)
    return None
