"""AvgPool3dGrad three ways: a plain call, a two-phase call and a graph."""

import torch

import gradkernels as gk
import gradkernels.torch  # Registers torch.ops.gradkernels.
from gradkernels import aclnn

x, dy = torch.randn(2, 4, 9, 11, 13), torch.randn(2, 4, 5, 6, 7)
window = [3, 3, 3], [2, 2, 2], [1, 1, 1]  # Kernel, stride and padding.

plain = gk.avg_pool3d_grad(dy, x.shape, *window)

two_phase = torch.empty_like(x)
size, executor = aclnn.aclnnAvgPool3dBackwardGetWorkspaceSize(
    dy, x, *window, ceilMode=False, countIncludePad=True, divisorOverride=0, gradInput=two_phase
)
aclnn.aclnnAvgPool3dBackward(torch.empty(size, dtype=torch.uint8), size, executor)


class Graph(torch.nn.Module):
    def forward(self, dy, x):
        return torch.ops.gradkernels.avg_pool3d_grad(dy, x, *window)


graph = torch.export.export(Graph(), (dy, x)).module()(dy, x)

exact = gk.reference.avg_pool3d_grad(dy, x.shape, *window)
for name, dx in {"plain": plain, "two-phase": two_phase, "graph": graph}.items():
    print(f"{name:10} error against float64: {(dx - exact).norm() / exact.norm():.1e}")
