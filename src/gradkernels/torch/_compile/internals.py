"""The private parts of PyTorch's compiler that the back end uses. Importing them takes a second."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._C import _has_storage
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition
from torch.fx.graph import _BoxedCodeGen
from torch.nn import Parameter
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

_FIRST_RUN_CHECK = "_AnalyzeCustomOpInputOutputMode"
"""The mode under which AOTAutograd runs each graph once, to check users' operators."""


def differentiated(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    rewrite_joint: Callable[[fx.GraphModule], None],
    for_training: Callable[[fx.GraphModule, bool], Callable[..., Any]],
    for_inference: Callable[[fx.GraphModule], Callable[..., Any]],
) -> Callable[..., Any]:
    """Run AOTAutograd. A forward then saves what it does in eager mode, and recomputes no more.

    `for_training` is told whether its graph is the forward.
    """

    def partition(joint: fx.GraphModule, *arguments: Any, **options: Any) -> Any:
        rewrite_joint(joint)
        return default_partition(joint, *arguments, **options)

    compiler = aot_autograd(
        fw_compiler=lambda graph, _: for_training(graph, True),
        bw_compiler=lambda graph, _: for_training(graph, False),
        inference_compiler=lambda graph, _: for_inference(graph),
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )
    return compiler(module, inputs)


def boxed(module: fx.GraphModule) -> Callable[..., Any]:
    """The graph as a function that empties the list of its inputs, so each is freed once read."""
    module.graph.set_codegen(_BoxedCodeGen())
    module.recompile()

    def run(inputs: list[Any]) -> Any:
        return module.forward(inputs)

    vars(run)["_boxed_call"] = True
    return run


def is_watched() -> bool:
    """Whether a mode or a transform watches this run."""
    modes = {type(mode).__name__ for mode in _get_current_dispatch_mode_stack()}
    return bool(modes - {_FIRST_RUN_CHECK}) or torch._C._are_functorch_transforms_active()


def are_plain(inputs: Sequence[Any]) -> bool:
    """Whether no tensor among a graph's inputs is more than its memory."""
    return not any(
        type(it) not in (Tensor, Parameter)
        or it._is_zerotensor()
        or it.is_neg()
        or not _has_storage(it)
        for it in inputs
        if isinstance(it, Tensor)
    )
