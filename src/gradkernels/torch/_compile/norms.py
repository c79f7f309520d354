"""Recognising a norm in Dynamo's graph, by its name or by its formula."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from gradkernels.torch import _functional
from gradkernels.torch._compile import nodes
from gradkernels.torch._compile.chains import is_number, other_factor
from gradkernels.torch._compile.motion import may_merge, returns_its_input
from gradkernels.torch._compile.nodes import value
from gradkernels.torch._compile.spelling import step_of
from gradkernels.torch._functional import rms
from gradkernels.torch._functional.activation import activation_of
from gradkernels.torch._functional.normalisation import MOST_AXES


class Norm(NamedTuple):
    """The nodes that normalise, and the library's function for the same."""

    function: Callable[..., Tensor]
    arguments: dict[str, Any]
    axis: int | None
    """Of a weight and a bias; None if no further ones can join them."""
    nodes: list[fx.Node]
    factor: float = 1.0
    """By which the nodes' result differs from the function's."""

    @property
    def has_effects(self) -> bool:
        """Whether it moves running statistics."""
        measures = self.arguments.get("training") or self.arguments.get("use_input_stats")
        kept = self.arguments.get("running_mean"), self.arguments.get("running_var")
        return bool(measures) and any(kept)


def _along(axis: int, kind: str, input: Tensor, eps: float, **more: Any) -> Tensor:
    chosen = activation_of(more["activation"], more["slope"])
    return rms.along(axis, input, (more["weight"], more["bias"]), kind, eps, chosen)


def _is_eps(eps: Any) -> bool:
    return is_number(eps) and rms.takes_eps(eps)


def _axis(dim: Any, x: Tensor) -> int | None:
    dim = dim[0] if isinstance(dim, (tuple, list)) and len(dim) == 1 else dim
    return dim % x.ndim if type(dim) is int else None


def _by_name(node: fx.Node) -> Norm | None:
    name, input, options = step_of(node)
    if not name.endswith("_norm") or not (options["eps"] is None or _is_eps(options["eps"])):
        return None
    arguments = {"input": input, **options}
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
    if total.name != "add" or not _is_eps(eps) or (averaging := step_of(mean)).name != "mean":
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


def _uncast(node: Any, readers: list[fx.Node]) -> Any:
    """The source of a cast that loses nothing, if neither changes before the `readers` are done."""
    is_wider = step_of(node).name == "to" and value(node).dtype == torch.float32
    is_plain = is_wider and nodes.is_for_kernels(node.args[0]) and may_merge([node, *readers])
    return node.args[0] if is_plain else node


def _one_axis(kind: str, x: Any, axis: int | None, eps: float, parts: list[fx.Node]) -> Norm | None:
    if axis is None or any(map(returns_its_input, parts)):
        return None
    arguments = {"input": _uncast(x, parts), "eps": eps, "weight": None, "bias": None}
    return Norm(functools.partial(_along, axis, kind), arguments, axis, parts)


def _by_length(node: fx.Node) -> Norm | None:
    """`normalize`, which is an RMS norm but for the root of the number of channels."""
    name, x, options = step_of(node)
    if name != "normalize" or options["p"] != 2 or not _is_eps(options["eps"]):
        return None
    if (axis := _axis(options["dim"], value(node))) is None:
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
    parts += root, node
    if any(len(it.users) > 1 for it in parts[:-1]):
        return None
    is_its_own = x is squared or _uncast(x, parts) is _uncast(squared, parts)
    return _one_axis("rms", x, axis, eps, parts) if is_its_own else None


def norm_ending_at(node: fx.Node) -> Norm | None:
    """The norm whose result the node is, if the kernels can stand in for it."""
    if not 2 <= value(node).ndim <= MOST_AXES:
        return None
    norm = _by_name(node) or _by_length(node) or _by_root(node)
    is_taken = norm and nodes.is_for_kernels(norm.arguments["input"]) and may_merge(norm.nodes)
    return norm if is_taken else None
