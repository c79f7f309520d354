"""Average pooling, over given windows or adaptive ones."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gradkernels._core.arguments import flag, integer, per_axis
from gradkernels._core.errors import DeclinedError, invalid, renaming
from gradkernels._core.operator import describer
from gradkernels._core.recording import Recorder
from gradkernels._ops.resampling import adaptive, pooling
from gradkernels._ops.resampling.problem import AdaptiveAxis, Resampling
from gradkernels.torch import _internals, _tensors
from gradkernels.torch._devices import device_of
from gradkernels.torch._ops import spellings
from gradkernels.torch._ops.spellings import NAMES, Sizes, Tensors, for_rank, ops, override_both
from gradkernels.torch._route import REFUSED, by_winner, decline_for, left_to_pytorch

_FORMATS = {2: "NCHW", 3: "NCDHW"}


def _windowed(rank: int) -> Callable[..., Tensor]:
    name = f"avg_pool{rank}d"

    @for_rank(name, rank)
    def pool(
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        """As `torch.nn.functional.{name}`, on (N, C, {axes}) with or without N.

        It saves no tensor and takes half types. Under autocast it has PyTorch's type.

        Raises:
            InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

        Example:
            >>> {name}(torch.full((1, {fours}), 3.0), 4).item()
            3.0
        """
        run = getattr(functional if left_to_pytorch(name, input, names_faults=True) else ops, name)
        # The window is checked here, so that a wrong one meets our error and not the schema's.
        kernel = per_axis("kernel_size", kernel_size, rank, 1)
        is_unset = stride is None or (isinstance(stride, (tuple, list)) and len(stride) == 0)
        steps = kernel if is_unset else per_axis("stride", stride, rank, 1)
        window = kernel, steps, per_axis("padding", padding, rank, 0), flag("ceil_mode", ceil_mode)
        if divisor_override is not None:
            divisor_override = integer("divisor_override", divisor_override, -(2**63), 2**63 - 1)
            if (
                divisor_override == 0
            ):  # To the operators it would mean None, but PyTorch refuses it.
                raise invalid("divisor_override", 0, "be None or an integer other than 0")
        x = _tensors.autocast(name, input)
        x = _tensors.in_its_format(x) if x.ndim == rank + 2 else x
        with renaming(NAMES):
            y: Tensor = run(
                x, *window, flag("count_include_pad", count_include_pad), divisor_override
            )
        return y

    return pool


def for_each_axis(values: Any, rank: int) -> list[Any]:
    """A list as it is, or one value for all axes. Nothing is checked."""
    return list(values) if isinstance(values, (tuple, list)) else [values] * rank


def is_size(size: list[Any], rank: int) -> bool:
    """Whether there is a positive integer for each axis."""
    kinds = int, np.integer, torch.SymInt
    are_integers = all(isinstance(n, kinds) and not isinstance(n, bool) for n in size)
    return len(size) == rank and are_integers and all(n > 0 for n in size)


def _adaptively(x: Tensor, size: list[int]) -> Any:
    """Adaptive pooling by the kernels. On a GPU a 3D result is contiguous, as PyTorch's is."""
    rank = len(size)
    keeps_layout = x.ndim == rank + 2 and not (rank == 3 and device_of(x).is_gpu)
    x = _tensors.in_its_format(x) if keeps_layout else _tensors.contiguous(x)
    return ops.adaptive_avg_pool(x, size, _FORMATS[rank])


def _adaptive(rank: int) -> Callable[..., Tensor]:
    name = f"adaptive_avg_pool{rank}d"

    @for_rank(name, rank)
    def pool(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
        """As `torch.nn.functional.{name}`, on (N, C, {axes}) with or without N.

        It saves no tensor, and sums half types in float32. Under autocast it has PyTorch's type.

        Raises:
            InvalidArgumentError: `input` is not a tensor. Other mistakes raise PyTorch's errors.

        Example:
            >>> {name}(torch.full((1, {fours}), 3.0), 1).item()
            3.0
        """
        size = for_each_axis(output_size, rank)
        is_regular = isinstance(input, Tensor) and input.ndim in (rank + 1, rank + 2)
        if is_regular and rank > 1 and output_size is not None and len(size) == rank:
            size = [input.shape[axis] if n is None else n for axis, n in enumerate(size, -rank)]
        fault = None if is_regular and is_size(size, rank) else REFUSED
        if left_to_pytorch("adaptive_avg_pool", input, otherwise=fault):
            stock: Tensor = getattr(functional, name)(input, output_size)
            return stock
        if rank == 1:  # As in PyTorch, which gives the result a 2D one's memory format.
            return adaptive_avg_pool2d(input.unsqueeze(-2), [1, *size]).squeeze(-2)
        x = _tensors.autocast(name, input)
        y: Tensor = by_winner("adaptive_avg_pool", _adaptively, getattr(functional, name), x, size)
        return y

    return pool


def decline_if_faster(like: Tensor, problem: Any) -> None:
    """Decline a pooling or resizing in `like`'s type, if its device's rules say so."""
    (source, *_), (result,) = problem.inputs, problem.results
    elements = max(math.prod(source.shape), math.prod(result.shape))
    decline_for(device_of(like).few_rows(like, elements, max(result.spatial)))


def _in_aten(function: Callable[..., Any], rank: int, recorder: Recorder, *arguments: Any) -> Any:
    """The override of any pooling or gradient. ATen's arguments are the declared operator's."""
    is_gradient = "_grad" in function.__name__
    first, input = arguments[0], arguments[is_gradient]
    if arguments[is_gradient + 6 :] == (0,):
        raise DeclinedError("a divisor of 0")
    call = describer(function)(*arguments, data_format=_FORMATS[rank])
    decline_if_faster(first, call.problem)
    last = rank == 2 and _internals.suggests_channels_last(input)  # In 3D, PyTorch's never are.
    return recorder.run(call, last, first.dtype)


def equivalent(problem: Resampling) -> Callable[[Tensors], Any]:
    """PyTorch's own forward for a pooling problem."""
    axes: Any = problem.axes
    arguments: list[Any]
    if isinstance(axes[0], AdaptiveAxis):
        name, arguments = "adaptive_avg_pool", [[axis.output for axis in axes]]
    else:
        name, arguments = (
            "avg_pool",
            [[getattr(it, key) for it in axes] for key in ("kernel", "stride", "padding")],
        )
        arguments += (
            spellings.rounds_up(axes, arguments[0]),
            axes[0].count_include_pad,
            axes[-1].divisor,
        )
    pool = getattr(functional, f"{name}{len(axes)}d")
    return lambda given: pool(given["x"], *arguments)


avg_pool2d, avg_pool3d = map(_windowed, (2, 3))
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = map(_adaptive, (1, 2, 3))

for _rank in 2, 3:
    _name = f"avg_pool{_rank}d"
    _pair = [
        functools.partial(_in_aten, getattr(pooling, _name + it), _rank) for it in ("", "_grad")
    ]
    _gpu: dict[str, Any] = {"on_gpu": _name, "adds_atomically": _rank == 3}
    override_both(_name, _pair, out=_name, keeps_layout=_rank == 2, **_gpu)
    _pair = [
        functools.partial(_in_aten, it, _rank)
        for it in (adaptive.adaptive_avg_pool, adaptive.adaptive_avg_pool_grad)
    ]
    _gpu = {"on_gpu": "adaptive_avg_pool", "adds_atomically": True}
    override_both(f"_adaptive_{_name}", _pair, out=f"adaptive_{_name}" * (_rank == 3), **_gpu)
