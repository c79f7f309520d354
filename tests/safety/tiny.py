"""Strategies for valid layers that take about a millisecond."""

from functools import cache, partial

from hypothesis import strategies as st

from tests.safety.layers import ACTIVATIONS, EPILOGUES, KINDS, Maxima, Normalised, Padded, Plain
from tests.support.examples import example
from tests.support.layers import Conv, Norm, Pool, Resize
from tests.support.resampling import MODES, Resampled

_CHANNELS = st.sampled_from([1, 3, 17])


@cache
def sizes(count, low, high):
    return st.tuples(*[st.integers(low, high)] * count)


_STEPS = st.just((1, 1, 1)) | sizes(3, 1, 3)


@st.composite
def convs(draw, even_pads=False):
    kernel, strides, dilations = draw(sizes(3, 1, 3)), draw(_STEPS), draw(_STEPS)
    pads = draw(sizes(3 if even_pads else 6, 0, 2))
    pads = tuple(pads[i // 2] for i in range(6)) if even_pads else pads
    space = [(k - 1) * d + draw(st.integers(1, 4)) for k, d in zip(kernel, dilations, strict=True)]
    batch, groups = draw(sizes(2, 1, 2))
    inputs, outputs = (groups * draw(st.sampled_from([1, 2, 3, 17])) for _ in range(2))
    return Conv((batch, inputs, *space), outputs, kernel, strides, pads, dilations, groups)


@st.composite
def pools(draw, axes):
    x = (*draw(st.sampled_from([(1,), (2,), ()])), draw(_CHANNELS), *draw(sizes(axes, 3, 6)))
    kernel = draw(sizes(axes, 1, 3))
    stride = kernel if draw(st.booleans()) else draw(sizes(axes, 1, 3))
    padding = tuple(draw(st.integers(0, size // 2)) for size in kernel)
    flags = draw(st.booleans()), draw(st.booleans())
    return Pool(x, kernel, stride, padding, *flags, draw(st.sampled_from([None, None, 3])))


def resizes(scales=(None,)):
    x = st.tuples(st.integers(1, 2), _CHANNELS, st.integers(1, 7), st.integers(1, 7))
    return st.builds(
        Resize, x, sizes(2, 1, 7), st.booleans(), st.sampled_from(scales), st.booleans()
    )


@st.composite
def norms(draw):
    groups, space = draw(st.integers(1, 3)), draw(st.lists(st.integers(2, 3), max_size=3))
    x = (draw(st.integers(1, 2)), groups * draw(st.integers(6, 9)), *space)
    return Norm(x, groups, draw(st.sampled_from([1.0, 1.702])), draw(st.booleans()))


_RANKS = st.integers(1, 3)


@st.composite
def convs_of_rank(draw, ranks=_RANKS, **options):
    return draw(convs(**options)).of_rank(draw(ranks))


@st.composite
def padded(draw):
    conv = draw(convs_of_rank())
    modes = tuple(draw(st.sampled_from(options)) for options in Padded.possible_modes(conv))
    return Padded(conv, modes, draw(st.sampled_from(EPILOGUES)))


@st.composite
def shapes(draw, low, high, ranks=_RANKS):
    return draw(st.integers(1, 2)), draw(_CHANNELS), *draw(sizes(draw(ranks), low, high))


@st.composite
def resampled(draw, modes=MODES, ranks=_RANKS):
    x, mode = draw(shapes(1, 6, ranks)), draw(st.sampled_from(modes))
    size = draw(sizes(len(x) - 2, 1, 6))
    if mode not in ("linear", "cubic"):
        return Resampled(x, size, mode)
    return Resampled(x, size, mode, draw(st.booleans()), antialias=draw(st.booleans()))


@st.composite
def maxima(draw, ranks=_RANKS):
    x = draw(shapes(5, 7, ranks))
    kernel, stride, dilation = (draw(sizes(len(x) - 2, 1, most)) for most in (3, 3, 2))
    padding = tuple(draw(st.integers(0, size // 2)) for size in kernel)
    return Maxima(x, kernel, stride, padding, dilation, draw(st.booleans()))


@st.composite
def normalised(draw, kinds=KINDS):
    """Each statistic has at least six terms, or else dx could cancel to zero."""
    groups, space = draw(st.integers(1, 3)), draw(st.lists(st.integers(2, 3), max_size=2))
    x = (draw(st.integers(1, 2)), groups * draw(st.integers(6, 9)), *space, draw(st.integers(6, 9)))
    return Normalised(x, draw(st.sampled_from(kinds)), draw(st.sampled_from(ACTIVATIONS)), groups)


_PLAIN = st.builds(Plain, shapes(1, 6))
_CONVS_2D = convs().map(lambda layer: layer.of_rank(2))
_LAYERS = {
    "conv2d": (_CONVS_2D, "forward"),
    "conv2d_backprop_filter": (_CONVS_2D, "filter_gradient"),
    "conv2d_backprop_input": (_CONVS_2D, "input_gradient"),
    "conv3d": (convs(), "forward"),
    "conv3d_backprop_filter": (convs(), "filter_gradient"),
    "conv3d_backprop_input": (convs(), "input_gradient"),
    "avg_pool2d": (pools(2), "forward"),
    "avg_pool2d_grad": (pools(2), "gradient"),
    "avg_pool3d": (pools(3), "forward"),
    "avg_pool3d_grad": (pools(3), "gradient"),
    "resize_bicubic": (resizes(), "forward"),
    "resize_bicubic_grad": (resizes(), "gradient"),
    "group_norm_swish": (norms(), "forward"),
    "group_norm_swish_grad": (norms(), "gradient"),
    "norm": (normalised(), "forward"),
    "norm_grad": (normalised(), "gradient"),
    "resize": (resampled(), "forward"),
    "resize_grad": (resampled(), "gradient"),
    "adaptive_avg_pool": (resampled([None]), "forward"),
    "adaptive_avg_pool_grad": (resampled([None]), "gradient"),
    "max_pool": (maxima(), "forward"),
    "max_pool_grad": (maxima(), "gradient"),
    "_max_pool_lookup": (maxima(), "lookup"),
    "_convolution": (padded(), "forward"),
    "_convolution_backprop_input": (padded(), "input_gradient"),
    "_convolution_backprop_filter": (padded(), "filter_gradient"),
    "_channel_sum": (_PLAIN, "bias_gradient"),
    "_contiguous": (_PLAIN, "contiguous"),
}


def case_maker(data, operator):
    """On a drawn layer where the operator has a strategy, and else its declared example."""
    if operator not in _LAYERS:
        return partial(example, operator, 2)
    layers, method = _LAYERS[operator]
    return getattr(data.draw(layers, "layer"), method)
