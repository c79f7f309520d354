"""The private parts of PyTorch's compiler that the back end uses. Importing them takes a second."""

import inspect
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch._C import _has_storage
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses import FakeTensor
from torch.fx.graph import _BoxedCodeGen
from torch.nn import Parameter
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

aten = torch.ops.aten

_FIRST_RUN_CHECK = "_AnalyzeCustomOpInputOutputMode"
"""The mode under which AOTAutograd runs each graph once, to check users' operators."""

Compiler = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]


def differentiated(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    rewrite_joint: Callable[[fx.GraphModule], None],
    for_training: Compiler,
    for_inference: Compiler,
) -> Callable[..., Any]:
    """Run AOTAutograd. A forward then saves what it does in eager mode, and recomputes no more."""

    def partition(joint: fx.GraphModule, *arguments: Any, **options: Any) -> Any:
        rewrite_joint(joint)
        return default_partition(joint, *arguments, **options)

    compiler = aot_autograd(
        fw_compiler=for_training,
        inference_compiler=for_inference,
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )
    with mock.patch.object(torch.compiler, "_is_compiling_flag", True):  # Not before PyTorch 2.13.
        return compiler(module, inputs)


def boxed(module: fx.GraphModule) -> Callable[..., Any]:
    """The graph as a function that empties the list of its inputs, so each is freed once read."""
    module.graph.set_codegen(_BoxedCodeGen())
    module.recompile()

    def run(inputs: list[Any]) -> Any:
        return module.forward(inputs)

    vars(run)["_boxed_call"] = True
    return run


def is_plain_fake(value: object) -> bool:
    """Whether tracing saw a strided tensor that is of no subclass, and in no transform."""
    return type(value) is FakeTensor and value.layout == torch.strided and not value.is_nested


def hint(size: int | torch.SymInt) -> int:
    """The size in the call that is being compiled; 0 if it depends on values."""
    return size if isinstance(size, int) else size.node.hint or 0


def is_erased(node: fx.Node) -> bool:
    return node._erased


def aliases(target: object) -> bool:
    """Whether an operator's result may share memory with its input."""
    if not isinstance(target, OpOverload):
        return False
    is_unsafe = target.__name__.startswith(("_unsafe_view", "unsafe_"))
    return is_unsafe or any(result.alias_info for result in target._schema.returns)


def aten_name(target: object) -> str:
    """As in "native_batch_norm.out"; empty for what is not ATen's."""
    is_atens = isinstance(target, OpOverload) and target.namespace == "aten"
    return str(target).removeprefix("aten.").removesuffix(".default") if is_atens else ""


def only_reads_shape(node: fx.Node) -> bool:
    return node.target in (aten.sym_size.int, aten.sym_numel.default)


def writes(node: fx.Node) -> bool:
    """Whether a node of a functional graph may change its inputs, as the graph's last nodes do."""
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def is_foreign(node: fx.Node) -> bool:
    """Whether the node calls what may hold on to a tensor: a subgraph, or a user's operator."""
    if isinstance(node.target, OpOverload):
        return node.target.namespace not in ("aten", "prims", "gradkernels")
    return isinstance(node.target, HigherOrderOperator)


def needs_dispatcher(inputs: Sequence[Any]) -> bool:
    """Whether a mode or a transform watches this run, or a tensor is more than its memory."""
    modes = {type(mode).__name__ for mode in _get_current_dispatch_mode_stack()}
    if modes - {_FIRST_RUN_CHECK} or torch._C._are_functorch_transforms_active():
        return True
    return any(
        type(it) not in (Tensor, Parameter)
        or it._is_zerotensor()
        or it.is_neg()
        or not _has_storage(it)
        for it in inputs
        if isinstance(it, Tensor)
    )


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
