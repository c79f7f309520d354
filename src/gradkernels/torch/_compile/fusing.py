"""Putting one differentiable call in the place of a norm, its scaling and its activation.

Resizing gets the library's function here too, because AOTAutograd would take it apart.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from gradkernels.torch import _functional
from gradkernels.torch._compile import internals, motion, nodes
from gradkernels.torch._compile.chains import Link, follow_changes, is_number, link_after
from gradkernels.torch._compile.nodes import value
from gradkernels.torch._compile.norms import Norm, norm_ending_at
from gradkernels.torch._compile.spelling import step_of
from gradkernels.torch._functional.activation import RECTIFIERS
from gradkernels.torch._functional.common import records
from gradkernels.torch._internals import suggests_channels_last


def _fused(norm: Norm, steps: list[str | None], dtype: torch.dtype) -> Callable[..., Tensor]:
    """The function that AOTAutograd traces. It takes each step's operand, then the norm's own."""
    function, axis, factor = norm.function, norm.axis, norm.factor

    def fused_norm(*operands: Any, input: Tensor, **given: Any) -> Tensor:
        x = input.to(torch.promote_types(input.dtype, dtype))
        is_frozen = not records(x, given.get("weight"), given.get("bias"))
        if is_frozen and records(*(it for it in operands if isinstance(it, Tensor))):
            x = x.clone()  # Eager mode records only the later steps, and so does not save x.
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
        flat = operand.to(dtype, copy=True).flatten()  # A product below may save a bias.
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


def _links(norm: Norm) -> list[Link]:
    """The steps that join a norm, up to an activation. A rectifier overtakes a dropout."""
    links: list[Link] = []
    parts, types = list(norm.nodes), {value(norm.arguments["input"]).dtype, torch.float32}
    while link := link_after(follow_changes(parts[-1]), norm.axis):
        parts += link.nodes
        has_dropped = any(it.name == "dropout" for it in links)
        if value(parts[-1]).dtype not in types and link.name != "prelu":
            break
        if has_dropped and link.name not in RECTIFIERS:
            break
        if not motion.may_merge(parts, have_effects=has_dropped or norm.has_effects):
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


def _pad(input: Tensor, pad: Any, mode: str = "constant", value: Any = None) -> Tensor:
    """`functional.pad`. Tracing alone would lose a volume's channels-last layout in two modes."""
    padded = functional.pad(input, pad, mode, value)
    is_lost = input.ndim == 5 and mode in ("reflect", "replicate") and suggests_channels_last(input)
    return padded.contiguous(memory_format=torch.channels_last_3d) if is_lost else padded


def fuse(module: fx.GraphModule) -> None:
    """Change a graph of Dynamo's in place, and those within it, as of checkpointed regions."""
    for part in module.modules():
        if not (isinstance(part, fx.GraphModule) and motion.can_be_read(part.graph)):
            continue
        for node in list(part.graph.nodes):
            if internals.is_erased(node) or not nodes.is_for_kernels(node):
                continue
            if node.target is functional.interpolate:
                node.target = _functional.interpolate
            elif node.target in (functional.pad, torch._C._nn.pad):
                node.target = _pad
            elif norm := norm_ending_at(node):
                _replace(norm)
        part.recompile()
