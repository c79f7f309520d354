"""The private parts of PyTorch's compiler that the back end uses. Importing them takes a second."""

from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition
from torch._ops import OpOverload
from torch._subclasses import FakeTensor
from torch.fx.graph import _BoxedCodeGen
from torch.fx.operator_schemas import normalize_function

aten = torch.ops.aten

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


def keywords_of(node: Any) -> dict[str, Any] | None:
    """All of a call's arguments by name, defaults included; None if its signature is not known."""
    if node.op != "call_function":
        return None
    named = normalize_function(
        node.target, node.args, node.kwargs, normalize_to_only_use_kwargs=True
    )
    return named and dict(named.kwargs)
