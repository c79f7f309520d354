"""`torch.compile(model, backend="gradkernels")`, which PyTorch finds by its entry point.

Norms are fused in Dynamo's graph, since the fused operator brings a gradient of its own. All else
waits until AOTAutograd has differentiated that graph and made it functional. No code is generated:
each node calls a kernel, or PyTorch.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from gradkernels._core.errors import invalid
from gradkernels.torch import _pool
from gradkernels.torch._compile import (
    binding,
    folding,
    fusing,
    internals,
    layout,
    lowering,
    reuse,
    tidying,
)
from gradkernels.torch._functional.common import obstacle


def _rewrite(module: fx.GraphModule, trains: bool = True) -> None:
    """Run the passes on the graph of a forward and its backward together, or else of inference."""
    tidying.drop_idle_steps(module.graph, trains)
    lowering.lower(module.graph)
    folding.fold(module.graph, trains)
    layout.choose(module.graph)


def _runnable(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    reuse.work_in_place(module.graph)
    binding.bind(module.graph)
    return internals.boxed(module)


def _for_inference(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    _rewrite(module, trains=False)
    run, pools = _runnable(module, inputs), _pool.Pools.shared()

    @functools.wraps(run)
    def with_pool(arguments: list[Any]) -> Any:
        with pools.borrowed():
            return run(arguments)

    return with_pool


def backend(module: fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """Compile one of Dynamo's graphs. Every `mode` is the same here."""
    if options := settings.get("options"):
        raise invalid("options", options, "be None, since this back end has none")
    if obstacle():
        return module.forward
    fusing.fuse(module)
    return internals.differentiated(module, inputs, _rewrite, _runnable, _for_inference)
