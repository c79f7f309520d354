"""The peers: other libraries that the benchmark times beside the kernels.

For a single layer, each yields its ways to compute it in a given type. The fastest counts.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from gradkernels._bench.cases import Case
from gradkernels._bench.layers import FORWARD, Arrays, Conv, Layer
from gradkernels._core.arrays import Array, NumpyArray
from gradkernels._core.dtypes import DType
from gradkernels._core.settings import get_num_threads, set_num_threads

Ways: TypeAlias = Iterator[Callable[[], Array]]


def tensor(array: NumpyArray) -> Array:
    """A tensor on an array's memory. torch does not know NumPy's bfloat16."""
    import torch

    if array.dtype == DType.BFLOAT16.numpy:
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array)


def eager(case: Case[Layer], arrays: Arrays, last: bool, dtype: DType) -> Ways:
    """PyTorch's own kernels."""
    yield from _in_torch(case.subject.in_torch(), case, arrays, last, dtype)


def compiled(case: Case[Layer], arrays: Arrays, last: bool, dtype: DType) -> Ways:
    """The forward pass under `torch.compile`, or the backward pass that it generates."""
    import torch

    forward = torch.compile(case.subject.in_torch(), dynamic=False, fullgraph=True)
    yield from _in_torch(forward, case, arrays, last, dtype)


def _in_torch(forward: Any, case: Case[Layer], arrays: Arrays, last: bool, dtype: DType) -> Ways:
    """PyTorch's `forward` or its gradient. A gradient of one node bypasses autograd's engine."""
    import torch

    tensors = {}
    for name, array in arrays.items():
        it = array if torch.is_tensor(array) else tensor(array)
        tensors[name] = (it.movedim(-1, 1) if last and it.ndim > 2 else it).to(dtype.torch)
    if case.direction == FORWARD:
        yield partial(forward, tensors)
        return
    names = case.subject.differentiated(case.direction)
    leaves = [tensors[name].detach().requires_grad_() for name in names]
    y, dy = forward(tensors | dict(zip(names, leaves, strict=True))), tensors["dy"]
    node, inputs = y.grad_fn, [it for it, _ in y.grad_fn.next_functions]
    if not callable(node) or len(leaves) > 1 or any(it and it.next_functions for it in inputs):
        yield lambda: torch.autograd.grad(y, leaves, dy, True)[0]
    else:
        place, run = list(map(bool, inputs)).index(True), torch.no_grad()(node)
        yield partial(run, dy) if len(inputs) == 1 else lambda: run(dy)[place]


def deterministic(case: Case[Layer], arrays: Arrays, last: bool, dtype: DType) -> Ways:
    """cuDNN, held to the algorithms that give the same bits on every run, as ours do."""
    from torch.backends import cudnn

    def restricted(call: Callable[[], Array]) -> Array:
        before, cudnn.deterministic = cudnn.deterministic, True
        try:
            return call()
        finally:
            cudnn.deterministic = before

    if isinstance(case.subject, Conv):
        yield from (partial(restricted, call) for call in eager(case, arrays, last, dtype))


def jitted(case: Case[Layer], arrays: Arrays, last: bool, dtype: DType) -> Ways:
    """JAX under `jit`. A gradient either recomputes what it needs, or reads stored residuals."""
    import jax

    def ready(function: Callable[..., Array], *arguments: Any) -> Callable[[], Array]:
        run = jax.jit(function)
        return lambda: jax.block_until_ready(run(*arguments))

    layer, cpu = case.subject, jax.devices("cpu")[0]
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


class Peer(NamedTuple):
    """A peer's title in charts, its package, and our extra that installs that."""

    title: str
    package: str
    extra: str
    ways: Callable[[Case[Layer], Arrays, bool, DType], Ways] = lambda *_: iter(())
    """By default none, for a peer that takes only whole models."""


PEERS = {
    "eager": Peer("PyTorch eager", "torch", "bench", eager),
    "compile": Peer("torch.compile", "torch", "bench", compiled),
    "inductor": Peer("Inductor", "torch", "bench"),
    "jax": Peer("JAX", "jax", "jax", jitted),
    "deterministic": Peer("deterministic cuDNN", "torch", "gpu", deterministic),
    "openvino": Peer("OpenVINO", "openvino", "runtimes"),
    "onnxruntime": Peer("ONNX Runtime", "onnxruntime", "runtimes"),
}

RUNTIMES = "openvino", "onnxruntime"
"""The peers that race only in whole networks' inference, and there by default if installed."""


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
    if "compile" in names or "inductor" in names:
        import torch

        torch.compiler.reset()
