"""Putting one differentiable call in the place of a norm, its scaling, residual and activation.

This works on Dynamo's graph, before AOTAutograd, since the fused operator has its own gradient.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from gradkernels._ops.activations import Activation
from gradkernels.torch._devices import device_of
from gradkernels.torch._graph import contests, formulas, internals, motion, nodes, spelling
from gradkernels.torch._graph.nodes import value
from gradkernels.torch._graph.spelling import step_of
from gradkernels.torch._ops import activation as activations
from gradkernels.torch._ops.norm.call import KINDS, Norm, is_number
from gradkernels.torch._ops.spellings import BEFORE_AUTOGRAD, FORMULAS

_SWISHES = [formulas.formula(f"z * sigmoid({it})") for it in ("z", "slope * z")]

_is_readable = functools.partial(nodes.is_for_kernels, or_gpu=True)


class _Found(NamedTuple):
    """A norm in a graph: what makes its call, the arguments for that, and the nodes it replaces."""

    make: Callable[..., Any]
    arguments: tuple[Any, ...]
    parts: list[fx.Node]

    def traced(self) -> Any:
        """The call on the values that tracing saw; None if there is none."""
        return self.make(*fx.node.map_arg(self.arguments, value))


class _Link(NamedTuple):
    """A step after a norm: "mul", "add", "residual", "dropout", an `Activation`, or "" if idle."""

    step: Any
    operand: Any
    parts: list[fx.Node]
    """The last of them has the step's result."""


def _is_closed(parts: list[fx.Node]) -> bool:
    """Whether only the last of these nodes has other readers, and all may run where it stands."""
    is_private = all(user in parts for part in parts[:-1] for user in part.users)
    return is_private and motion.may_merge(parts)


def _candidates(node: fx.Node) -> Iterator[_Found]:
    """The norms that the node may be the result of: by name, or written out."""

    def uncast(operand: Any) -> Any:
        """The operand's source, if it is only a cast to float32 that the kernel can take over."""
        name, sources = step_of(operand)
        is_wider = name == "to" and value(operand).dtype == torch.float32
        if not (is_wider and _is_readable(sources[0])):
            return operand
        # Every reader is a step of the formula's kind, which a hook is not, and none comes later.
        is_plain = all(step_of(user).name and user <= node for user in operand.users)
        return sources[0] if is_plain and motion.may_merge([operand, node]) else operand

    if (kind := KINDS.get(spelling.name_of(node))) and (given := spelling.arguments_of(node)):
        yield _Found(kind, tuple(map(given.get, ["input", *kind.arguments])), [node])
    for formula, written in FORMULAS if step_of(node).name else ():
        for variables, parts in formulas.matches(formula, node, step_of, uncast):
            if not any(map(motion.returns_its_input, parts)):
                arguments = variables["x"], variables["axis"], variables["eps"]
                yield _Found(written.of_formula, arguments, sorted(set(parts)))


def _norm_ending_at(node: fx.Node) -> _Found | None:
    for found in _candidates(node):
        tensors = [it for it in found.arguments if isinstance(value(it), Tensor)]
        if _is_readable(found.arguments[0]) and all(map(_is_readable, tensors)):
            call = found.traced()
            if call is not None and call.is_regular() and _is_closed(found.parts):
                return found
    return None


def _residual(z: fx.Node, node: fx.Node, call: Norm) -> _Link | None:
    """The link of a node that adds a whole tensor to z, if the norm should take that over."""
    name, operands = step_of(node)
    if name != "add" or operands.count(z) != 1 or not call.takes_residual:
        return None
    other = operands[operands[0] is z]
    if not (_is_readable(other) and nodes.laid_alike(z, other)):
        return None
    if call.is_affine and not value(node).requires_grad:  # A convolution's epilogue takes it all.
        return None
    if value(node).requires_grad != value(z).requires_grad:  # PyTorch would not save the input.
        return None
    is_spare = getattr(other.target, "__name__", "") == "fused_norm" and len(other.users) == 1
    changes_other = value(node) is value(other)
    return _Link("residual", other, [node]) if is_spare or not changes_other else None


def _single(z: fx.Node, node: fx.Node, call: Norm) -> _Link | None:
    """The link that one node is, which alone reads z."""
    if link := _residual(z, node, call):
        return link
    if motion.returns_its_input(node) and value(node) is not value(z):  # As in `total += z`.
        return None
    if activation := activations.of_node(node, z):
        slopes = activations.weight_of(activation)
        fits = slopes is None or (
            _is_readable(slopes) and (call.axis == 1 or value(slopes).numel() == 1)
        )
        return _Link(activation._replace(slope=None), activation.slope, [node]) if fits else None
    name, operands = step_of(node)
    if name in ("mul", "add") and operands.count(z) == 1:
        other = operands[operands[0] is z]
        is_plain = not isinstance(value(other), Tensor) or _is_readable(other)
        return _Link(name, other, [node]) if is_plain and call.takes(value(other)) else None
    match name, *operands:
        case ("to", source) | ("dropout", source, 0, _) | ("dropout", source, _, False) if (
            source is z
        ):
            return _Link("", None, [node])
        case "dropout", source, _, True if source is z and not device_of(value(z)).is_gpu:
            return _Link("dropout", None, [node])
        case "clamp", source, 0, None if source is z and not value(node).requires_grad:
            return _Link(Activation("relu"), 1.0, [node])  # Its gradient at zero would differ.
    return None


def _link_after(z: fx.Node, call: Norm) -> _Link | None:
    """The step that alone reads z, if the norm's kernel can take it over."""
    first = min(z.users, default=None)
    if first and value(first) is value(z):  # It changes z in place, so later readers read it.
        z.replace_all_uses_with(first, lambda user: user is not first)
    if len(z.users) == 1:
        return _single(z, first, call) if first and _is_readable(first) else None
    for formula in _SWISHES if len(z.users) == 2 else ():
        given = formulas.Match({"z": z}, ())
        for variables, found in formulas.matches(formula, max(z.users), step_of, found=given):
            slope, parts = variables.get("slope", 1.0), sorted(found)
            changes_z = motion.returns_its_input(parts[0])
            if is_number(slope) and first is parts[0] and not changes_z and _is_closed(parts):
                return _Link(Activation("swish"), float(slope), parts)
    return None


def _links(found: _Found) -> list[_Link]:
    """The steps that join a norm, up to an activation. A rectifier overtakes a dropout."""
    links: list[_Link] = []
    call, parts = found.traced(), list(found.parts)
    while link := _link_after(parts[-1], call):
        parts += link.parts
        function = link.step.function if isinstance(link.step, Activation) else None
        has_dropped = any(it.step == "dropout" for it in links)
        is_narrowed = value(parts[-1]).dtype not in (call.input.dtype, torch.float32)
        if is_narrowed and not (function and function.learns_slopes):  # Autocast narrows a PReLU.
            break
        if has_dropped and not (function and function.is_rectifier):
            break
        is_added = any(it.step == "residual" for it in links)
        is_cast = value(parts[-1]).dtype != call.input.dtype
        if (is_added and (is_cast or not function)) or (link.step == "residual" and is_cast):
            break
        if not motion.may_merge(parts, have_effects=has_dropped or call.moves_statistics):
            break
        links.append(link)
        if function:
            return links
    return links[:-1] if links and links[-1].step == "dropout" else links


def _fused(make: Callable[..., Any], steps: list[Any], dtype: torch.dtype) -> Callable[..., Tensor]:
    """The function that AOTAutograd traces, of the norm's arguments and the steps' operands."""

    def fused_norm(arguments: Any, operands: Any) -> Tensor:
        call: Norm = make(*arguments)
        pairs = list(zip(steps, operands, strict=True))
        call.absorb([pair for pair in pairs if pair[0] in ("mul", "add")], dtype)
        call.residual = next((it for step, it in pairs if step == "residual"), None)
        last = [step._replace(slope=it) for step, it in pairs if isinstance(step, Activation)]
        return call.run(last[0] if last else Activation()).to(dtype)

    return fused_norm


def _replace(found: _Found) -> None:
    links = _links(found)
    dropout = next((link.parts[0] for link in links if link.step == "dropout"), None)
    links = [link for link in links if link.step != "dropout"]
    parts = [*found.parts, *(node for link in links for node in link.parts)]
    graph, last = parts[0].graph, parts[-1]
    target = _fused(found.make, [link.step for link in links], value(last).dtype)
    arguments = found.arguments, [link.operand for link in links]
    if device_of(value(last)).is_gpu:
        call, steps = found.traced(), [link.step for link in links]
        call.residual = next((value(it.operand) for it in links if it.step == "residual"), None)
        activation = next((it for it in steps if isinstance(it, Activation)), Activation())
        title = f"{type(call).__name__} {steps}"
        if contests.loses(call.operator(activation), title, target, arguments, last):
            return
    with graph.inserting_before(last):
        new = graph.call_function(target, arguments)
    new.meta = dict(last.meta)
    if dropout:
        new.append(dropout)
        last.replace_all_uses_with(dropout)
        last.args, last.kwargs = (), {}
        dropout.replace_input_with(step_of(dropout).operands[0], new)
    else:
        last.replace_all_uses_with(new)
    for node in sorted(parts, reverse=True):
        graph.erase_node(node)


def fuse(graph: fx.Graph) -> None:
    """Fuse each norm of a graph."""
    for node in list(graph.nodes):
        is_live = not internals.is_erased(node) and _is_readable(node)
        if is_live and (found := _norm_ending_at(node)):
            _replace(found)


BEFORE_AUTOGRAD.append(fuse)
