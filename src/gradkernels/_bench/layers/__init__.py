"""One kind of layer for each operator: how we, PyTorch and JAX compute it."""

from gradkernels._bench.layers.avg_pool import AvgPool
from gradkernels._bench.layers.base import DIRECTIONS, FORWARD, GRAD, INPUT_GRAD, Arrays, Layer
from gradkernels._bench.layers.bicubic import Bicubic
from gradkernels._bench.layers.conv3d import Conv3d
from gradkernels._bench.layers.group_norm import GroupNorm
