"""One kind of layer for each operator: how we, PyTorch and JAX compute it."""

from gradkernels._bench.layers.base import DIRECTIONS, FORWARD, GRAD, INPUT_GRAD, Arrays, Layer
from gradkernels._bench.layers.convolution import Conv, Conv1d, Conv2d, Conv3d
from gradkernels._bench.layers.group_norm import GroupNorm
from gradkernels._bench.layers.norm import Norm
from gradkernels._bench.layers.pooling import AvgPool, MaxPool
from gradkernels._bench.layers.resize import AdaptivePool, Bicubic, Resize
