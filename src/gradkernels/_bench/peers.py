"""The rivals. Each yields ways to compute a case in a given type, compiled and ready to time."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias, cast

from gradkernels._bench.cases import Case
from gradkernels._bench.layers import FORWARD, Arrays, Conv
from gradkernels._core.arrays import Array
from gradkernels._core.dtypes import DType
from gradkernels._core.settings import get_num_threads, set_num_threads

Ways: TypeAlias = Iterator[Callable[[], Array]]


def eager(case: Case, arrays: Arrays, last: bool, dtype: DType) -> Ways:
    """PyTorch's own kernels."""
    yield _in_torch(case.layer.in_torch(), case, arrays, last, dtype)


def compiled(case: Case, arrays: Arrays, last: bool, dtype: DType) -> Ways:
    """The forward pass under `torch.compile`, or the backward pass that it generates."""
    import torch

    forward = torch.compile(case.layer.in_torch(), dynamic=False, fullgraph=True)
    yield _after_one_call(_in_torch(forward, case, arrays, last, dtype))


def _in_torch(
    forward: Any, case: Case, arrays: Arrays, last: bool, dtype: DType
) -> Callable[[], Array]:
    """A forward or its gradient. One of a single step is called without autograd's engine."""
    import torch

    from gradkernels._bench.tensors import as_torch_takes_them

    tensors = as_torch_takes_them(arrays, last, dtype)
    if case.direction == FORWARD:
        return partial(forward, tensors)
    names = case.layer.differentiated(case.direction)
    leaves = [tensors[name].detach().requires_grad_() for name in names]
    y, dy = forward(tensors | dict(zip(names, leaves, strict=True))), tensors["dy"]
    step, inputs = y.grad_fn, [it for it, _ in y.grad_fn.next_functions]
    if not callable(step) or len(leaves) > 1 or any(it and it.next_functions for it in inputs):
        return lambda: torch.autograd.grad(y, leaves, dy, True)[0]
    place, run = list(map(bool, inputs)).index(True), torch.no_grad()(step)
    return partial(run, dy) if len(inputs) == 1 else lambda: run(dy)[place]


def deterministic(case: Case, arrays: Arrays, last: bool, dtype: DType) -> Ways:
    """cuDNN, held to the algorithms that give the same bits on every run, as ours do."""
    from torch.backends import cudnn

    def restricted(call: Callable[[], Array]) -> Array:
        before, cudnn.deterministic = cudnn.deterministic, True
        try:
            return call()
        finally:
            cudnn.deterministic = before

    if isinstance(case.layer, Conv):
        for call in eager(case, arrays, last, dtype):
            yield _after_one_call(partial(restricted, call))


def jitted(case: Case, arrays: Arrays, last: bool, dtype: DType) -> Ways:
    """JAX under `jit`. A gradient either recomputes what it needs, or reads stored residuals."""
    import jax

    def ready(function: Callable[..., Array], *arguments: Any) -> Callable[[], Array]:
        run, wait = jax.jit(function), cast("Any", jax.block_until_ready)
        return _after_one_call(lambda: wait(run(*arguments)))

    layer, cpu = case.layer, jax.devices("cpu")[0]
    placed = {name: jax.device_put(a.astype(dtype.numpy), cpu) for name, a in arrays.items()}
    if case.direction == FORWARD:
        yield ready(partial(layer.jax_forward, last=last), placed)
        return
    names = layer.differentiated(case.direction)

    def pullback(given: Arrays) -> Any:
        def forward(*wanted: Array) -> Array:
            return layer.jax_forward(given | dict(zip(names, wanted, strict=True)), last)

        return jax.vjp(forward, *(given[name] for name in names))[1]

    yield ready(lambda given: pullback(given)(given["dy"]), placed)
    yield ready(lambda stored, dy: stored(dy), jax.jit(pullback)(placed), placed["dy"])


def _after_one_call(call: Callable[[], Array]) -> Callable[[], Array]:
    call()
    return call


def _only_whole_models(case: Case, arrays: Arrays, last: bool, dtype: DType) -> Ways:
    return iter(())


class Peer(NamedTuple):
    """A rival, and what it takes to install it."""

    title: str
    package: str
    extra: str
    ways: Callable[[Case, Arrays, bool, DType], Ways]


PEERS = {
    "eager": Peer("PyTorch eager", "torch", "bench", eager),
    "compile": Peer("torch.compile", "torch", "bench", compiled),
    "jax": Peer("JAX", "jax", "jax", jitted),
    "deterministic": Peer("deterministic cuDNN", "torch", "gpu", deterministic),
    "openvino": Peer("OpenVINO", "openvino", "runtimes", _only_whole_models),
    "onnxruntime": Peer("ONNX Runtime", "onnxruntime", "runtimes", _only_whole_models),
}

RUNTIMES = "openvino", "onnxruntime"
"""They race in inference alone, and by default there if they are installed."""


def share_threads(names: Sequence[str], threads: int | None) -> None:
    """Give the library and the peers `names` one thread count: `threads`, or the usual one."""
    if any(PEERS[name].package == "torch" for name in names):
        import torch

        torch.set_num_threads(threads or get_num_threads())
    set_num_threads(threads or get_num_threads())
    if "jax" in names:
        os.environ["PJRT_NPROC"] = str(get_num_threads())  # XLA reads it when it first runs.


def forget_compilations(names: Sequence[str]) -> None:
    """Reset `torch.compile`, which after a few shapes would refuse the same function."""
    if "compile" in names:
        import torch

        torch.compiler.reset()
