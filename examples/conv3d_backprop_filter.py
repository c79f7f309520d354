"""Conv3DBackpropFilterV2 three ways: a plain call, a two-phase call and a graph."""

import torch

import gradkernels as gk
import gradkernels.torch  # Registers torch.ops.gradkernels.
from gradkernels import aclnn

x, dy = torch.randn(2, 4, 8, 10, 12), torch.randn(2, 6, 8, 10, 12)
filter_size = [6, 4, 3, 3, 3]
window = [1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1]  # Strides along NCDHW, and the six pads.

plain = gk.conv3d_backprop_filter(x, filter_size, dy, *window, data_format="NCDHW")

weight, two_phase = torch.zeros(filter_size), torch.empty(filter_size)
size, executor = aclnn.aclnnConvolutionBackwardGetWorkspaceSize(
    dy, x, weight, biasSizes=None, stride=[1], padding=[1], dilation=[1], transposed=False,
    outputPadding=[0], groups=1, outputMask=[False, True, False], cubeMathType=0,
    gradInput=None, gradWeight=two_phase, gradBias=None,
)  # fmt: skip
aclnn.aclnnConvolutionBackward(torch.empty(size, dtype=torch.uint8), size, executor)


class Graph(torch.nn.Module):
    def forward(self, x, dy):
        node = torch.ops.gradkernels.conv3d_backprop_filter
        return node(x, filter_size, dy, *window, data_format="NCDHW")


graph = torch.export.export(Graph(), (x, dy)).module()(x, dy)

exact = gk.reference.conv3d_backprop_filter(x, filter_size, dy, *window, data_format="NCDHW")
for name, dw in {"plain": plain, "two-phase": two_phase, "graph": graph}.items():
    print(f"{name:10} error against float64: {(dw - exact).norm() / exact.norm():.1e}")
