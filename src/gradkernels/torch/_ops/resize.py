"""Resizing. A call that is not plainly one for the kernels goes to PyTorch, errors included."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from gradkernels._core.arguments import Shape, flag, per_axis, real
from gradkernels._core.errors import DeclinedError, InvalidArgumentError, invalid, renaming
from gradkernels._core.operator import describer
from gradkernels._core.recording import Recorder
from gradkernels._ops.resampling.bicubic import resize_bicubic, resize_bicubic_grad
from gradkernels._ops.resampling.problem import Resampling, SamplingAxis
from gradkernels._ops.resampling.resizing import SMALLEST_SCALE, checked_scales, resize, resize_grad
from gradkernels.torch import _internals, _tensors
from gradkernels.torch._devices import device_of
from gradkernels.torch._ops import avg_pool, spellings
from gradkernels.torch._ops import sampling as cells
from gradkernels.torch._ops.avg_pool import decline_if_faster, for_each_axis, is_size
from gradkernels.torch._ops.spellings import NAMES, LackingError, Sizes, Tensors, ops, override_both
from gradkernels.torch._route import REFUSED, by_winner, decline_for, left_to_pytorch
from gradkernels.torch._tensors import in_its_format

_MODES = {
    (1, "linear"): "linear",
    (2, "bilinear"): "linear",
    (3, "trilinear"): "linear",
    (2, "bicubic"): "cubic",
    **{(rank, mode): mode for rank in (1, 2, 3) for mode in ("nearest", "nearest-exact", "area")},
}
"""Ours, by the rank and PyTorch's name."""

_FEWEST_LAST = 16
"""The fewest channels for which PyTorch's decomposition gives a channels-last result on a GPU."""


def _in_format_of(input: Tensor, y: Tensor) -> Tensor:
    """A resized y in its input's memory format, even if that input had only one position.

    The strides of such an input tell PyTorch its layout, and the kernels nothing.
    """
    is_lost = input.is_contiguous() and _internals.suggests_channels_last(input)
    return y.movedim(1, -1).contiguous().movedim(-1, 1) if is_lost else y


def _scaled_size(input: Tensor, factors: list[Any]) -> list[Any]:
    """The result's size; empty unless there is a usable factor for each axis."""
    are_usable = all(type(f) in (int, float) and SMALLEST_SCALE <= f < 2**31 for f in factors)
    if not are_usable or len(factors) != input.ndim - 2:
        return []
    return [torch.sym_int(input.shape[2 + i] * f) for i, f in enumerate(factors)]  # type: ignore[no-untyped-call]


def _stock(x: Tensor, size: Any, scales: Any, mode: str, aligned: Any, antialias: bool) -> Any:
    size, scales = (size, None) if scales[0] is None else (None, scales)
    return functional.interpolate(x, size, scales, mode, aligned, None, antialias)


def _resized(x: Tensor, size: Any, scales: Any, mode: str, aligned: Any, antialias: bool) -> Any:
    """`interpolate` by the kernels. `scales` are those that set the coordinates, or all None."""
    ours, geometry = _MODES[x.ndim - 2, mode], (x.shape[2:], size, scales)
    if "nearest" in ours:
        ours, scales = cells.nearest(ours, x, *geometry)
    elif ours == "linear" or antialias:
        _, scales = cells.interpolation(ours, *geometry)
    sampling = ours, bool(aligned), [float(scale or 0) for scale in scales]
    return _in_format_of(x, ops.resize(in_its_format(x), size, *sampling, antialias=antialias))


def interpolate(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """As `torch.nn.functional.interpolate`. It saves no tensor.

    The kernels' gradient is deterministic, and always the transpose of the forward. Mode "lanczos"
    runs in PyTorch.

    Raises:
        InvalidArgumentError: `input` is not a tensor. Other mistakes raise PyTorch's own errors.

    Example:
        >>> x = torch.ones(1, 1, 3, requires_grad=True)
        >>> interpolate(x, scale_factor=2.3).sum().backward()
        >>> x.grad.tolist()
        [[[3.0, 2.0, 1.0]]]
    """
    rank = input.ndim - 2 if isinstance(input, Tensor) else 0
    ours = _MODES.get((rank, mode), "") if isinstance(mode, str) else ""
    factors = for_each_axis(scale_factor, rank)
    after = _scaled_size(input, factors) if size is None and ours else for_each_axis(size, rank)
    interpolates = ours in ("linear", "cubic")
    is_regular = (
        ours != ""
        and is_size(after, rank)
        and (size is None or (scale_factor is None and not recompute_scale_factor))
        and (align_corners is None or (interpolates and type(align_corners) is bool))
        and (not antialias or (interpolates and rank == 2))
    )
    keeps_scales = size is None and not recompute_scale_factor
    given = tuple(factors if keeps_scales else [None] * rank)
    fault = None if is_regular else REFUSED
    if is_on_gpu := is_regular and device_of(input).is_gpu:
        fault = cells.unforeseen(input.shape[2:], after, given)
    if left_to_pytorch("resize", input, otherwise=fault):
        options = mode, align_corners, recompute_scale_factor, antialias
        stock: Tensor = functional.interpolate(input, size, scale_factor, *options)
        return stock
    if ours == "area":
        y: Tensor = getattr(avg_pool, f"adaptive_avg_pool{rank}d")(input, after)
        return y
    input = _tensors.autocast("interpolate", input) if is_on_gpu else input
    arguments = input, after, given, mode, align_corners, bool(antialias)
    resized: Tensor = by_winner("resize", _resized, _stock, *arguments)
    return resized


def interpolate_bicubic(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    align_corners: bool | None = False,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """As `torch.nn.functional.interpolate(mode="bicubic")`, on (N, C, H, W). It saves no tensor.

    Its gradient is deterministic, and always the transpose of the forward.

    Raises:
        InvalidArgumentError: Not exactly one of `size` and `scale_factor` is given, an argument is
            out of range, or `input` has the wrong rank or type.

    Example:
        >>> interpolate_bicubic(torch.ones(1, 3, 4, 4), scale_factor=1.5).shape
        torch.Size([1, 3, 6, 6])
    """
    if left_to_pytorch("resize_bicubic", input, names_faults=True):
        options = "bicubic", align_corners, recompute_scale_factor, antialias
        stock: Tensor = functional.interpolate(input, size, scale_factor, *options)
        return stock
    if input.ndim != 4:
        raise invalid("input", tuple(input.shape), "be (N, C, H, W)")
    if (size is None) == (scale_factor is None):
        raise InvalidArgumentError("size or scale_factor must be given, and only one of them")
    aligned = align_corners is not None and flag("align_corners", align_corners)
    scales = None
    if size is None:
        factors = [real("scale_factor", it, 0) for it in for_each_axis(scale_factor, 2)]
        if len(factors) != 2:
            raise invalid("scale_factor", scale_factor, "be one number or two")
        size = [torch.sym_int(input.shape[2 + i] * factors[i]) for i in range(2)]  # type: ignore[no-untyped-call]
        if size[0] < 1 or size[1] < 1:
            raise invalid("scale_factor", scale_factor, "leave at least one row and column")
        scales = None if recompute_scale_factor else factors
    elif recompute_scale_factor:
        raise invalid("recompute_scale_factor", True, "be None or False when size is given")
    input = _tensors.autocast("interpolate", input)
    arguments = in_its_format(input), per_axis("size", size, 2, 1), aligned, scales
    with renaming(NAMES):
        y: Tensor = ops.resize_bicubic(*arguments, antialias=flag("antialias", antialias))
    return _in_format_of(input, y)


class _Resizing(NamedTuple):
    """One of ATen's operators. After the sizes, it takes any `align_corners`, and the scales."""

    rank: int
    mode: str
    antialias: bool = False

    def forward(self, recorder: Recorder, input: Tensor, size: Shape, *options: Any) -> Any:
        if self.mode != "cubic":
            decline_for(device_of(input).lone_image(input, size))
        sampling, _ = self._sampling(input, input.shape, size, options)
        call = describer(resize_bicubic if self.mode == "cubic" else resize)(
            input, size, **sampling
        )
        if self.mode != "cubic":
            decline_if_faster(input, call.problem)
        return recorder.run(call, _internals.suggests_channels_last(input), input.dtype)

    def backward(
        self, recorder: Recorder, dy: Tensor, size: Shape, shape: Shape, *options: Any
    ) -> Any:
        if dy.shape[2:] != tuple(size):
            raise DeclinedError("a gradient of another size")
        sampling, pytorch_errs = self._sampling(dy, shape, size, options)
        gradient: Any = resize_bicubic_grad if self.mode == "cubic" else resize_grad
        call = describer(gradient)(dy, shape, **sampling)
        if self.mode != "cubic" and not pytorch_errs:
            decline_if_faster(dy, call.problem)
        keeps_layout = self.mode == "linear" or (self.rank == 2 and self.mode != "cubic")
        return recorder.run(call, keeps_layout and _internals.suggests_channels_last(dy), dy.dtype)

    def recorded(self, input: Tensor, size: Shape, *options: Any) -> Tensor | None:
        """The result with a history of its own, if the input's layout decides which cells it reads.

        ATen's backward is not told that layout. Any other call gives None.
        """
        sampling, is_ambiguous = self._sampling(input, input.shape, size, options)
        if not is_ambiguous:
            return None
        sampling["scales"] = [scale or 0 for scale in sampling["scales"]]
        y: Tensor = ops.resize(in_its_format(input), size, **sampling)
        return y

    def _sampling(
        self, like: Tensor, shape: Shape, size: Shape, options: Sequence[Any]
    ) -> tuple[dict[str, Any], bool]:
        """The arguments for `resize`, and whether PyTorch's gradient may be another forward's."""
        if {len(shape), len(size) + 2, like.ndim} != {self.rank + 2} or min(*shape, *size) < 1:
            raise DeclinedError(REFUSED)
        aligned, *given = (False, *options) if "nearest" in self.mode else options
        scales = checked_scales([*given, *[None] * (self.rank - len(given))], self.rank)
        geometry = tuple(shape[2:]), tuple(size), scales
        decline_for(cells.unforeseen(*geometry) if device_of(like).is_gpu else None)
        common = {"align_corners": aligned, "antialias": self.antialias}
        if self.mode == "cubic":  # It errs along an axis that is scaled but keeps its size.
            return {"scales": scales, **common}, cells.interpolation("", *geometry).scales != scales
        if self.mode == "linear":
            sampling = cells.interpolation(self.mode, *geometry)
            errs = self.antialias and sampling.scales != scales
        else:
            sampling = cells.nearest(self.mode, like, *geometry)
            errs = cells.kernels_disagree(self.mode, *geometry)
        return sampling._asdict() | common, errs


_RESIZINGS = {
    **{f"upsample_nearest{rank}d": _Resizing(rank, "nearest") for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": _Resizing(rank, "nearest-exact") for rank in (1, 2, 3)},
    "upsample_linear1d": _Resizing(1, "linear"),
    "upsample_bilinear2d": _Resizing(2, "linear"),
    "upsample_trilinear3d": _Resizing(3, "linear"),
    "_upsample_bilinear2d_aa": _Resizing(2, "linear", antialias=True),
    "upsample_bicubic2d": _Resizing(2, "cubic"),
    "_upsample_bicubic2d_aa": _Resizing(2, "cubic", antialias=True),
}


def _as_decomposed(input: Tensor) -> Tensor:
    """The input in the layout that PyTorch's decomposition gives its result on a GPU."""
    is_last = input.shape[1] >= _FEWEST_LAST and _internals.suggests_channels_last(input)
    return _tensors.in_layout(input, is_last)


def _linear(x: Tensor, size: Any, align_corners: bool, factors: Any) -> Any:
    """Linear resizing with the decomposition's arguments, and like that with no autocast."""
    size, scales = size or _scaled_size(x, factors), factors or [0] * len(size)
    return ops.resize(x, size, "linear", align_corners, [float(it) for it in scales])


def _linear_on_cpu(x: Tensor, size: Any, align_corners: bool, factors: Any) -> Any:
    mode = "bilinear" if x.ndim == 4 else "trilinear"
    return functional.interpolate(x, size, factors, mode, align_corners)


def _equivalent(problem: Resampling) -> Callable[[Tensors], Any]:
    axes: Any = problem.axes
    first, rank = axes[0], len(axes)
    if not isinstance(first, SamplingAxis):
        return avg_pool.equivalent(problem)
    mode = next(
        (name for (n, name), it in _MODES.items() if (n, it) == (rank, first.mode.value)), ""
    )
    if not mode or (first.antialias and rank != 2):
        raise LackingError(f"PyTorch has no such resizing in {rank}D")
    size, scales = [axis.output for axis in axes], None
    if any(axis.scale for axis in axes):
        scales = [axis.scale or 0.0 for axis in axes]
        if [int(axis.input * scale) for axis, scale in zip(axes, scales, strict=True)] != size:
            raise LackingError("PyTorch derives the size from the scales")
    aligned = first.align_corners if first.mode.interpolates else None
    arguments = None if scales else size, scales, mode, aligned, None, first.antialias
    return lambda given: functional.interpolate(given["x"], *arguments)


spellings.EQUIVALENTS[Resampling] = _equivalent
spellings.IN_GRAPHS[functional.interpolate] = interpolate
spellings.DECOMPOSITIONS["_upsample_linear_vec"] = spellings.Decomposed(
    "resize", _as_decomposed, _linear, _linear_on_cpu
)
spellings.KEEPING_LAYOUT.update([ops.resize, ops.resize_grad])
for _name, _it in _RESIZINGS.items():
    _history = _it.recorded if _it.rank > 1 and "nearest" in _it.mode else None
    override_both(
        _name,
        (_it.forward, _it.backward),
        out=_name,
        with_history=_history,
        on_gpu="resize_bicubic" if _it.mode == "cubic" else "resize",
        adds_atomically="nearest" not in _it.mode,
    )
