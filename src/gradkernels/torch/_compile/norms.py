"""Putting one differentiable call in the place of a norm, its scaling and its activation.

Resizing is taken here too, because AOTAutograd would take it apart into indexing.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn import functional

from gradkernels.torch import _functional
from gradkernels.torch._compile import internals, nodes
from gradkernels.torch._compile.chains import Link, is_number, link_after, other_factor
from gradkernels.torch._compile.nodes import value
from gradkernels.torch._compile.spelling import (
    may_have_effects,
    name_of,
    returns_its_input,
    step_of,
)
from gradkernels.torch._functional import rms
from gradkernels.torch._functional.activation import activation_of

_MOST_AXES = 8
_RECTIFIERS = "relu", "leaky_relu", "prelu"


class Norm(NamedTuple):
    """The nodes that normalise, and the library's function for the same."""

    function: Callable[..., Tensor]
    arguments: dict[str, Any]
    axis: int | None
    """Of a weight and a bias; None if no further ones can join them."""
    nodes: list[fx.Node]
    factor: float = 1.0
    """By which the nodes' result differs from the function's."""


def _along(axis: int, kind: str, input: Tensor, eps: float, **more: Any) -> Tensor:
    chosen = activation_of(more["activation"], more["slope"])
    return rms.along(axis, input, (more["weight"], more["bias"]), kind, eps, chosen)


def _axis(dim: Any, x: Tensor) -> int | None:
    dim = dim[0] if isinstance(dim, (tuple, list)) and len(dim) == 1 else dim
    return dim % x.ndim if type(dim) is int else None


def _by_name(node: fx.Node) -> Norm | None:
    name = name_of(node)
    if name not in ("group_norm", "instance_norm", "batch_norm", "rms_norm"):
        return None
    arguments = internals.keywords_of(node)
    if arguments is None or not (is_number(eps := arguments["eps"]) or eps is None):
        return None
    arguments.pop("cudnn_enabled", None)
    tensors = [arguments.get(it) for it in ("weight", "bias", "running_mean", "running_var")]
    if not all(it is None or nodes.is_for_kernels(it) for it in tensors):
        return None
    if any(
        it is not None and (value(it).requires_grad or value(it).ndim != 1) for it in tensors[2:]
    ):
        return None
    if any(isinstance(arguments.get(it), fx.Node) for it in ("momentum", "num_groups")):
        return None
    return Norm(getattr(_functional, name), arguments, None if name == "rms_norm" else 1, [node])


def _mean_square(node: Any) -> tuple[Any, int | None, float, list[fx.Node]] | None:
    """x, the axis, eps and the nodes of `x.pow(2).mean(axis, keepdim=True) + eps`."""
    total = step_of(node)
    operands: list[Any] = [total.input, total.options.get("other")]
    mean, eps = sorted(operands, key=is_number)
    if total.name != "add" or not is_number(eps) or (averaging := step_of(mean)).name != "mean":
        return None
    square = step_of(averaging.input)
    is_square = square.name == "square" or square.options in (
        {"exponent": 2},
        {"other": square.input},
    )
    if not is_square or square.name in ("add", "div") or averaging.options["keepdim"] is not True:
        return None
    axis = _axis(averaging.options["dim"], value(square.input))
    return square.input, axis, eps, [averaging.input, mean, node]


def _uncast(node: Any) -> Any:
    """The source of a cast that loses nothing."""
    is_wider = step_of(node).name == "to" and value(node).dtype == torch.float32
    return node.args[0] if is_wider and nodes.is_for_kernels(node.args[0]) else node


def _one_axis(kind: str, x: Any, axis: int | None, eps: float, parts: list[fx.Node]) -> Norm | None:
    if axis is None or eps < 0 or any(map(returns_its_input, parts)):
        return None
    arguments = {"input": _uncast(x), "eps": eps, "weight": None, "bias": None}
    return Norm(functools.partial(_along, axis, kind), arguments, axis, parts)


def _by_length(node: fx.Node) -> Norm | None:
    """`normalize`, which is an RMS norm but for the root of the number of channels."""
    name, x, options = step_of(node)
    if name != "normalize" or options["p"] != 2 or not is_number(options["eps"]):
        return None
    if (axis := _axis(options["dim"], value(node))) is None or options["eps"] < 0:
        return None
    count = value(node).shape[axis]
    if axis != 1 and not isinstance(count, int):  # Only channels are worth fixing in the graph.
        return None
    norm = _one_axis("clamped_rms", x, axis, options["eps"] ** 2 / int(count), [node])
    return norm and norm._replace(factor=int(count) ** -0.5)


def _by_root(node: fx.Node) -> Norm | None:
    """x over the root of its mean square, or times the reciprocal of that."""
    step = step_of(node)
    wanted = {"mul": "rsqrt", "div": "sqrt"}.get(step.name)
    operands = [step.options.get("other"), *[step.input] * (step.name == "mul")]
    root: Any = next((it for it in operands if step_of(it).name == wanted), None)
    if not (found := root and _mean_square(step_of(root).input)):
        return None
    (squared, axis, eps, parts), x = found, other_factor(step, root)
    if _uncast(x) is not _uncast(squared) or any(len(it.users) > 1 for it in [*parts, root]):
        return None
    return _one_axis("rms", x, axis, eps, [*parts, root, node])


def _fused(norm: Norm, steps: list[str | None], dtype: torch.dtype) -> Callable[..., Tensor]:
    """The function that AOTAutograd traces. It takes each step's operand, then the norm's own."""
    function, _, axis, _, factor = norm

    def fused_norm(*operands: Any, input: Tensor, **given: Any) -> Tensor:
        x = input.to(torch.promote_types(input.dtype, dtype))
        given |= {"activation": None, "slope": None}
        terms = [it for it in zip(steps, operands, strict=True) if it[0] in ("mul", "add")]
        if steps and steps[-1] not in (None, "mul", "add"):
            given |= {"activation": steps[-1], "slope": operands[-1]}
        if axis is not None:
            own = ("mul", factor), ("mul", given["weight"]), ("add", given["bias"])
            given["weight"], given["bias"] = _affine([*own, *terms], x, axis)
        y: Tensor = function(input=x, **given).to(dtype)
        return y

    return fused_norm


def _affine(terms: list[tuple[Any, Any]], x: Tensor, axis: int) -> list[Tensor | None]:
    """The weight and the bias that multiply and add as these terms do in turn."""
    terms = [(step, operand) for step, operand in terms if operand is not None]
    dtype, factor, weight, bias = torch.float32, 1.0, None, None

    def vector(operand: Any) -> Tensor:
        if not isinstance(operand, Tensor):
            return x.new_ones(x.shape[axis], dtype=dtype).mul(operand)
        flat = operand.to(dtype).flatten()
        return flat if nodes.equal(flat.shape, [x.shape[axis]]) else flat.expand(x.shape[axis])

    for step, operand in terms:
        if is_number(operand) and step == "mul":
            factor, bias = factor * operand, None if bias is None else bias * operand
        elif step == "mul":
            weight = vector(operand) if weight is None else weight * vector(operand)
            bias = None if bias is None else bias * vector(operand)
        elif not (is_number(operand) and operand == 0):
            bias = vector(operand) if bias is None else bias + vector(operand)
    if not math.isclose(factor, 1, rel_tol=1e-12):
        weight = vector(factor) if weight is None else weight * factor
    return [weight, bias]


def _is_undisturbed(parts: list[fx.Node]) -> bool:
    """Whether the first of these nodes could as well run where the last does."""
    node = min(parts)
    while (node := node.next) < max(parts):
        if node not in parts and may_have_effects(node):
            return False
    return True


def _links(norm: Norm) -> list[Link]:
    """The steps that join a norm, up to an activation. A rectifier overtakes a dropout."""
    links: list[Link] = []
    parts, types = list(norm.nodes), {value(norm.arguments["input"]).dtype, torch.float32}
    while link := link_after(parts[-1], norm.axis):
        parts += link.nodes
        has_dropped = any(it.name == "dropout" for it in links)
        if value(parts[-1]).dtype not in types and link.name != "prelu":
            break
        if not _is_undisturbed(parts) or (has_dropped and link.name not in _RECTIFIERS):
            break
        links.append(link)
        if link.name not in (None, "mul", "add", "dropout"):
            return links
    return links[:-1] if links and links[-1].name == "dropout" else links


def _replace(norm: Norm) -> None:
    links = _links(norm)
    dropout = next((link.nodes[0] for link in links if link.name == "dropout"), None)
    links = [link for link in links if link.name != "dropout"]
    parts = [*norm.nodes, *(node for link in links for node in link.nodes)]
    graph, last = parts[0].graph, parts[-1]
    target = _fused(norm, [link.name for link in links], value(last).dtype)
    with graph.inserting_before(last):
        new = graph.call_function(target, tuple(link.operand for link in links), norm.arguments)
    new.meta = dict(last.meta)
    if dropout:
        new.append(dropout)
        last.replace_all_uses_with(dropout)
        last.args, last.kwargs = (), {}
        dropout.replace_input_with(step_of(dropout).input, new)
    else:
        last.replace_all_uses_with(new)
    for node in sorted(parts, reverse=True):
        graph.erase_node(node)


def fuse(module: fx.GraphModule) -> None:
    """Change a graph of Dynamo's in place, and those within it, as of checkpointed regions."""
    for part in module.modules():
        if not isinstance(part, fx.GraphModule) or internals.has_transforms(part):
            continue
        for node in list(part.graph.nodes):
            if internals.is_erased(node) or not nodes.is_for_kernels(node):
                continue
            if node.target is functional.interpolate:
                node.target = _functional.interpolate
            elif 2 <= value(node).ndim <= _MOST_AXES:
                norm = _by_name(node) or _by_length(node) or _by_root(node)
                if (
                    norm
                    and nodes.is_for_kernels(norm.arguments["input"])
                    and _is_undisturbed(norm.nodes)
                ):
                    _replace(norm)
        part.recompile()
