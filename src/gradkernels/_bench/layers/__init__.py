"""One kind of layer for each operator: how we, PyTorch and JAX compute it."""

from gradkernels._bench.layers.base import DIRECTIONS, FORWARD, GRAD, Arrays, Layer
from gradkernels._bench.layers.convolution import Conv, Conv1d, Conv2d, Conv3d
from gradkernels._bench.layers.norm import GroupNorm, Norm
from gradkernels._bench.layers.resampling import AdaptivePool, AvgPool, Bicubic, MaxPool, Resize

_RESAMPLINGS = AvgPool, AdaptivePool, MaxPool, Bicubic, Resize

KINDS: dict[str, type[Layer]] = {
    kind.operator: kind for kind in (Conv3d, Conv2d, Conv1d, *_RESAMPLINGS, GroupNorm, Norm)
}
"""Each kind of layer, by its name on the command line."""
