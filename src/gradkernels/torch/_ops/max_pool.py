"""Max pooling."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gradkernels._core.arguments import flag
from gradkernels._core.call import Call
from gradkernels._core.errors import renaming
from gradkernels._core.operator import describer
from gradkernels._core.recording import Recorder
from gradkernels._ops.resampling.maxima.operators import (
    CHANNELS_FIRST,
    max_pool,
    max_pool_grad,
    window_of,
)
from gradkernels._ops.resampling.maxima.problem import Gradient, Maxima
from gradkernels.torch import _internals, _tensors
from gradkernels.torch._devices import device_of
from gradkernels.torch._ops import spellings
from gradkernels.torch._ops.spellings import (
    NAMES,
    LackingError,
    Sizes,
    Tensors,
    for_rank,
    ops,
    override,
)
from gradkernels.torch._route import by_winner, decline_for, left_to_pytorch

_FORWARD: Callable[..., Call[Any]] = describer(max_pool)
_GRADIENT: Callable[..., Call[Any]] = describer(max_pool_grad)


def _stock(x: Tensor, rank: int, window: Any, return_indices: bool) -> Any:
    return getattr(functional, f"max_pool{rank}d")(x, *window, return_indices=return_indices)


def _pooled(x: Tensor, rank: int, window: Any, return_indices: bool) -> Any:
    x = _tensors.in_its_format(x) if x.ndim == rank + 2 else x
    needs_indices = return_indices or _tensors.records(x)
    with renaming(NAMES):
        y, indices = ops.max_pool(x, *window, CHANNELS_FIRST[rank], return_indices=needs_indices)
    return (y, indices) if return_indices else y


def _function(rank: int) -> Callable[..., Any]:
    name = f"max_pool{rank}d"

    @for_rank(name, rank)
    def pool(
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        """As `torch.nn.functional.{name}`, on (N, C, {axes}) with or without N.

        It saves the indices, and not its input. Under autocast it has PyTorch's type.

        Raises:
            InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

        Example:
            >>> {name}(torch.full((1, {fours}), 3.0), 4).item()
            3.0
        """
        window = window_of(rank, kernel_size, stride, padding, dilation, ceil_mode)
        return_indices = flag("return_indices", return_indices)
        if left_to_pytorch("max_pool", input):
            return _stock(input, rank, window, return_indices)
        x = input if return_indices else _tensors.autocast(name, input)
        return by_winner("max_pool", _pooled, _stock, x, rank, window, return_indices)

    return pool


def _gives_channels_last(rank: int, input: Tensor, is_forward: bool) -> bool:
    """The layout of PyTorch's own results. Without a batch, only its 3D forward ever has it."""
    if input.ndim == rank + 2:
        return _internals.suggests_channels_last(input)
    if not (is_forward and (rank, input.ndim) == (3, 4)) or input.is_contiguous():
        return False
    return input.unsqueeze(0).is_contiguous(memory_format=torch.channels_last_3d)


def _forward(rank: int, with_indices: bool, recorder: Recorder, input: Tensor, *window: Any) -> Any:
    last, data_format = _gives_channels_last(rank, input, True), CHANNELS_FIRST[rank]
    call = _FORWARD(input, *window, data_format=data_format, return_indices=with_indices)
    return recorder.run(call, last, input.dtype, *[torch.int64] * with_indices)


def _backward(rank: int, recorder: Recorder, dy: Tensor, input: Tensor, *arguments: Any) -> Tensor:
    *window, indices = arguments
    last, data_format = _gives_channels_last(rank, input, False), CHANNELS_FIRST[rank]
    call = _GRADIENT(dy, indices, input, *window, data_format=data_format)
    decline_for(device_of(dy).slower_scatter(call.problem, dy, last))
    dx: Tensor = recorder.run(call, last, dy.dtype)
    return dx


def _equivalent(problem: Maxima | Gradient) -> Callable[[Tensors], Any]:
    """PyTorch's own pooling; or its gradient, since given indices need not be any forward's."""
    rank, axes = len(problem.axes), problem.axes
    window = [
        [getattr(it, key) for it in axes] for key in ("kernel", "stride", "padding", "dilation")
    ]
    ceil_mode = spellings.rounds_up(axes, [axis.reach + 1 for axis in axes])
    if isinstance(problem, Maxima):
        pool = getattr(functional, f"max_pool{rank}d")
        return lambda given: pool(given["x"], *window, ceil_mode, problem.return_indices)
    if rank == 1:
        window = [[int(n != 2), *it] for n, it in enumerate(window)]
    backward = getattr(torch.ops.aten, f"max_pool{max(rank, 2)}d_with_indices_backward")

    def gradient(given: Tensors) -> Any:
        tensors = [given[it] for it in ("grad_output", "x", "indices")]
        dy, x, indices = [it.unsqueeze(2) for it in tensors] if rank == 1 else tensors
        if not torch.isin(indices, torch.arange(problem.cells, device=dy.device)).all():
            raise LackingError("PyTorch would follow an index of -1")
        return backward(dy, x, *window, ceil_mode, indices).view_as(given["x"])

    return gradient


max_pool1d, max_pool2d, max_pool3d = map(_function, (1, 2, 3))

spellings.EQUIVALENTS.update({Maxima: _equivalent, Gradient: _equivalent})
for _rank in 1, 2, 3:  # PyTorch makes these of the ones with indices, which it then drops.
    _kernel = functools.partial(_forward, _rank, False)
    override(f"max_pool{_rank}d", _kernel, is_composite=True, on_gpu="max_pool")
for _rank in 2, 3:
    _name = f"max_pool{_rank}d_with_indices"
    override(_name, functools.partial(_forward, _rank, True), keeps_layout=True, on_gpu="max_pool")
    _out = f"{_name}_backward.grad_input"
    override(
        f"{_name}_backward",
        functools.partial(_backward, _rank),
        out_overload=_out,
        keeps_layout=True,
        on_gpu="max_pool",
        adds_atomically=_rank == 3,
    )
    spellings.WITHOUT_SECOND_RESULT[_name] = f"max_pool{_rank}d"
spellings.DECOMPOSITIONS["max_pool3d_with_indices"] = spellings.Decomposed(
    "max_pool",
    _tensors.contiguous,
    lambda x, *window: _pooled(x, 3, window_of(3, *window), True),
    functional.max_pool3d_with_indices,
)
