"""GroupNormSwishGrad three ways: a plain call, a two-phase call and a graph."""

import torch

import gradkernels as gk
import gradkernels.torch  # Registers torch.ops.gradkernels.
from gradkernels import aclnn

x, dy = torch.randn(2, 32, 16, 16), torch.randn(2, 32, 16, 16)
gamma, beta, groups = torch.randn(32), torch.randn(32), 8
y, mean, rstd = gk.group_norm_swish(x, gamma, beta, groups)
inputs = dy, mean, rstd, x, gamma, beta

plain = gk.group_norm_swish_grad(*inputs, groups)

two_phase = torch.empty_like(x), torch.empty_like(gamma), torch.empty_like(beta)
size, executor = aclnn.aclnnGroupNormSwishGradGetWorkspaceSize(
    *inputs, groups, "NCHW", 1.0, True, True, *two_phase
)
aclnn.aclnnGroupNormSwishGrad(torch.empty(size, dtype=torch.uint8), size, executor)


class Graph(torch.nn.Module):
    def forward(self, dy, mean, rstd, x, gamma, beta):
        return torch.ops.gradkernels.group_norm_swish_grad(dy, mean, rstd, x, gamma, beta, groups)


graph = torch.export.export(Graph(), inputs).module()(*inputs)

exact = gk.reference.group_norm_swish_grad(*inputs, groups)
for name, gradients in {"plain": plain, "two-phase": two_phase, "graph": graph}.items():
    error = max((a - b).norm() / b.norm() for a, b in zip(gradients, exact, strict=True))
    print(f"{name:10} error against float64: {error:.1e}")
