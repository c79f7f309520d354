"""ResizeBicubicV2Grad three ways: a plain call, a two-phase call and a graph."""

import torch

import gradkernels as gk
import gradkernels.torch  # Registers torch.ops.gradkernels.
from gradkernels import aclnn

image, dy = torch.randn(2, 3, 20, 30), torch.randn(2, 3, 45, 64)

plain = gk.resize_bicubic_grad(dy, image.shape)

two_phase = torch.empty_like(image)
size, executor = aclnn.aclnnUpsampleBicubic2dBackwardGetWorkspaceSize(
    dy, [45, 64], image.shape, alignCorners=False, scalesH=0, scalesW=0, gradInput=two_phase
)
aclnn.aclnnUpsampleBicubic2dBackward(torch.empty(size, dtype=torch.uint8), size, executor)


class Graph(torch.nn.Module):
    def forward(self, dy, image):
        return torch.ops.gradkernels.resize_bicubic_grad(dy, image)


graph = torch.export.export(Graph(), (dy, image)).module()(dy, image)

exact = gk.reference.resize_bicubic_grad(dy, image.shape)
for name, dx in {"plain": plain, "two-phase": two_phase, "graph": graph}.items():
    print(f"{name:10} error against float64: {(dx - exact).norm() / exact.norm():.1e}")
