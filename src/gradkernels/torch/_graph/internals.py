"""The private parts of PyTorch that reading a graph needs."""

import importlib
import inspect
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, cast

import torch
from torch import fx
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses import FakeTensor

aten = torch.ops.aten

asks_for_transforms = torch._C._are_functorch_transforms_active
"""Whether `torch.func` is at work. Dynamo leaves a node for each time that our own code asks."""


def by_inductor(
    module: fx.GraphModule, inputs: Sequence[Any], mode: str | None = None, options: Any = None
) -> Callable[..., Any]:
    """A graph of Dynamo's as `torch.compile` would compile it by default, with these settings."""
    inductor = importlib.import_module("torch._inductor")
    chosen = {name.replace("-", "_"): it for name, it in (options or {}).items()}
    settings = inductor.list_mode_options(mode or "default") | chosen
    return cast("Callable[..., Any]", inductor.compile(module, list(inputs), settings))


def is_plain_fake(value: object) -> bool:
    """Whether tracing saw a strided tensor that is of no subclass, and in no transform."""
    return type(value) is FakeTensor and value.layout == torch.strided and not value.is_nested


def hint(size: int | torch.SymInt) -> int:
    """The size in the call that is being compiled; 0 if it depends on values."""
    return size if isinstance(size, int) else size.node.hint or 0


def is_erased(node: fx.Node) -> bool:
    """Whether the node has been taken out of its graph."""
    return node._erased


def aliases(target: object) -> bool:
    """Whether an operator's result may share memory with its input."""
    if not isinstance(target, OpOverload):
        return False
    is_unsafe = target.__name__.startswith(("_unsafe_view", "unsafe_"))
    return is_unsafe or any(result.alias_info for result in target._schema.returns)


def aten_name(target: object) -> str:
    """An operator's name, such as "native_batch_norm.out"; empty for what is not ATen's."""
    is_atens = isinstance(target, OpOverload) and target.namespace == "aten"
    return str(target).removeprefix("aten.").removesuffix(".default") if is_atens else ""


def only_reads_shape(node: fx.Node) -> bool:
    """Whether the node asks for a size of its input, and not for values."""
    return node.target in (aten.sym_size.int, aten.sym_numel.default)


def writes(node: fx.Node) -> bool:
    """Whether a node of a functional graph may change its inputs, as the graph's last nodes do."""
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def is_foreign(node: fx.Node) -> bool:
    """Whether the node calls what may hold on to a tensor: a subgraph, or a user's operator."""
    if isinstance(node.target, OpOverload):
        return node.target.namespace not in ("aten", "prims", "gradkernels")
    return isinstance(node.target, HigherOrderOperator)


def schema_of(target: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The signature that a call of PyTorch's function or method `name` matches; else None.

    A deprecated one, such as that of `torch.add(a, alpha, b)`, matches no schema as it stands.
    """
    if isinstance(target, FunctionType):
        return inspect.signature(target)
    if not isinstance(target, OpOverload):
        named = {"self" if key == "input" else key: it for key, it in kwargs.items()}
        try:
            overload = torch._C._jit_resolve_packet(f"aten::{name}", *args, **named)
        except RuntimeError:
            return None
        target = getattr(getattr(aten, name), overload)
    parameters = [
        inspect.Parameter(
            "input" if it.name == "self" else it.name,
            inspect.Parameter.KEYWORD_ONLY
            if it.kwarg_only
            else inspect.Parameter.POSITIONAL_OR_KEYWORD,
            default=it.default_value,
        )
        for it in target._schema.arguments
    ]
    return inspect.Signature(parameters)
