"""`jax.lax.conv_general_dilated` in terms of a convolution and its input gradient."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from gradkernels._core.arrays import Array
from gradkernels._core.errors import DeclinedError
from gradkernels._ops.convolution.any_rank import _convolution, _convolution_backprop_input
from gradkernels.jax._choice import check_worth, either
from gradkernels.jax._primitives import apply

_LEAST_FLOPS, _LEAST_IN_GROUPS = {1: math.inf, 2: 3e7, 3: 1e6}, 1e5
"""The fewest FLOPs worth the kernels: by spatial rank, and with groups. Plain 1D gains nothing."""


def _flat(pairs: Any) -> tuple[int, ...]:
    return tuple(map(int, np.ravel(pairs)))


class _Layout:
    """Channels first or last, and the operators' arguments in that order."""

    def __init__(self, rank: int, is_last: bool) -> None:
        self._rank, self._is_last = rank, is_last
        self.data_format = "".join(self.arranged("N", "C", "DHW"[-rank:]))

    def arranged(self, batch: Any, channels: Any, spatial: Any) -> tuple[Any, ...]:
        return (batch, *spatial, channels) if self._is_last else (batch, channels, *spatial)

    def order(self, spec: Sequence[int]) -> tuple[int, ...]:
        """The permutation from one of JAX's `dimension_numbers` to this layout."""
        return self.arranged(spec[0], spec[1], spec[2:])

    def padded(self, x: Array, pads: Any, gaps: Any = 0) -> Array:
        """x with zeros around it and `gaps` zeros between its elements. Negative `pads` cut."""
        each = np.column_stack([pads, np.broadcast_to(gaps, self._rank)]).tolist()
        config = self.arranged((0, 0, 0), (0, 0, 0), map(tuple, each))
        return lax.pad(x, np.zeros((), x.dtype), config) if np.any(each) else x

    def attributes(self, strides: Any, pads: Any, dilations: Any, groups: int) -> dict[str, Any]:
        return {
            "strides": self.arranged(1, 1, _flat(strides)),
            "pads": _flat(np.maximum(pads, 0)),
            "dilations": self.arranged(1, 1, _flat(dilations)),
            "groups": groups,
            "data_format": self.data_format,
        }


def _stored(filter: Array, spec: Sequence[int]) -> dict[str, Any]:
    """The filter and its format, with no transposition if the kernels know its own."""
    outputs, inputs, *taps = spec
    letters = "DHW"[-len(taps) :]
    known = {(outputs, inputs, *taps): f"NC{letters}", (outputs, *taps, inputs): f"N{letters}C"}
    if name := known.get(tuple(range(filter.ndim))):
        return {"filter": filter, "filter_format": name}
    return {"filter": filter.transpose(*taps, inputs, outputs), "filter_format": f"{letters}CN"}


def _flipped(filter: Array, spec: Sequence[int], groups: int) -> dict[str, Any]:
    """The filter with its taps reversed, and each group's inputs and outputs swapped."""
    outputs, inputs, *taps = spec
    flipped = lax.rev(filter, taps).transpose(*taps, inputs, outputs)
    *sizes, each, total = flipped.shape
    swapped = flipped.reshape(*sizes, each, groups, total // groups).swapaxes(-1, -3)
    return _stored(swapped.reshape(*sizes, total // groups, -1), [-1, -2, *range(len(taps))])


def _by_kernels(wanted: Any, lhs: Array, rhs: Array, *options: Any) -> Array:
    strides, padding, spacing, dilations, numbers, *rest = options
    groups, batch_groups, precision, _, sharding = rest
    rank = lhs.ndim - 2
    is_algorithm = isinstance(precision, (lax.DotAlgorithm, lax.DotAlgorithmPreset))
    if rank not in _LEAST_FLOPS or batch_groups != 1 or is_algorithm or sharding is not None:
        raise DeclinedError("the kernels have no such convolution")
    of_x, of_filter, of_y = lax.conv_dimension_numbers(lhs.shape, rhs.shape, numbers)
    least = _LEAST_FLOPS[rank] if groups == 1 else _LEAST_IN_GROUPS
    check_worth(2 * wanted.size * rhs.size / rhs.shape[of_filter[0]], least)
    layout = _Layout(rank, is_last=of_x[1] != 1)
    dtype = lhs.dtype if lhs.dtype == wanted.dtype else np.float32
    x, filter = lhs.astype(dtype).transpose(layout.order(of_x)), rhs.astype(dtype)
    spacing, dilations = (np.array([1] * rank if it is None else it) for it in (spacing, dilations))
    reach = (np.take(rhs.shape, of_filter[2:]) - 1) * dilations
    if isinstance(padding, str):
        padding = lax.padtype_to_pads(np.take(lhs.shape, of_x[2:]), reach + 1, strides, padding)
    pads = np.array(padding)

    if max(spacing) > 1 and math.prod(strides) == 1:  # A transposed convolution.
        cuts = reach[:, None] - pads
        batch, channels, *sizes = np.take(wanted.shape, of_y)
        reached = layout.arranged(batch, channels, sizes + np.minimum(cuts, 0).sum(axis=1))
        given = _flipped(filter, of_filter, groups)
        given |= layout.attributes(spacing, cuts, dilations, groups)
        y = apply(_convolution_backprop_input, input_size=_flat(reached), out_backprop=x, **given)
        y = layout.padded(y, np.maximum(-cuts, 0))
    else:
        given = _stored(filter, of_filter) | layout.attributes(strides, pads, dilations, groups)
        y = apply(_convolution, x=layout.padded(x, np.minimum(pads, 0), spacing - 1), **given)
    return y.transpose(np.argsort(layout.order(of_y))).astype(wanted.dtype)


def conv_general_dilated(
    lhs: jax.Array,
    rhs: jax.Array,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: Any = None,
    preferred_element_type: Any = None,
    out_sharding: Any = None,
) -> jax.Array:
    """Convolve as `jax.lax.conv_general_dilated` does, with its arguments.

    Flax's `Conv` takes it as `conv_general_dilated`. Sums are in float32 at any `precision`.

    Raises:
        TypeError, ValueError: JAX's own, for arguments that it refuses.

    Example:
        >>> import jax.numpy as jnp
        >>> x, filter = jnp.ones((1, 8, 16, 16, 16)), jnp.ones((4, 8, 3, 3, 3))
        >>> conv_general_dilated(x, filter, (1, 1, 1), "SAME").max().item()
        216.0
    """
    window = window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers
    rest = feature_group_count, batch_group_count, precision, preferred_element_type, out_sharding
    return either(_by_kernels, lax.conv_general_dilated, (lhs, rhs), *window, *rest)
