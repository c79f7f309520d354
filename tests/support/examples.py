"""One layer of each kind, for the rules that bind every operator."""

import pytest

from tests.support.layers import Conv, Norm, Pool, Resize


def _operators(conv, pool2d, pool3d, resize, norm):
    """A function that makes a case, by operator name."""
    return {
        "conv3d": conv.forward,
        "conv3d_backprop_filter": conv.filter_gradient,
        "conv3d_backprop_input": conv.input_gradient,
        "avg_pool2d": pool2d.forward,
        "avg_pool2d_grad": pool2d.gradient,
        "avg_pool3d": pool3d.forward,
        "avg_pool3d_grad": pool3d.gradient,
        "resize_bicubic": resize.forward,
        "resize_bicubic_grad": resize.gradient,
        "group_norm_swish": norm.forward,
        "group_norm_swish_grad": norm.gradient,
    }


def small(batch=2):
    """Layers whose axes all differ in size, so that a mix-up shows."""
    return _operators(
        Conv((batch, 6, 4, 5, 7), 10, pads=(1,) * 6),
        Pool((batch, 6, 7, 9), (3, 2), (2, 2), (1, 0)),
        Pool((batch, 6, 5, 7, 9), (2, 3, 3), (2, 2, 2), (0, 1, 1)),
        Resize((batch, 6, 5, 7), (8, 11)),
        Norm((batch, 6, 5, 7), 3),
    )


SMALL = small()

THREADED = _operators(
    Conv((1, 24, 12, 22, 26), 40, pads=(1,) * 6),
    Pool((1, 20, 150, 170), (3, 3), (1, 1), 1),
    Pool((1, 20, 24, 40, 50), (3, 3, 3), (2, 2, 2), 1),
    Resize((1, 20, 90, 110), (170, 190)),
    Norm((1, 20, 150, 170), 2),
)
"""Single samples that are large enough to be split over threads."""

every_operator = pytest.mark.parametrize("operator", SMALL)
