"""Writes `v1/` with the release of format version 1. Later code must never rewrite those files.

From the root of a checkout, with the `models` and `dev` extras installed:

    release=$(mktemp -d)
    git archive b92b18b src | tar -x -C "$release"
    PYTHONPATH="$release/src" python tests/stored/write_v1.py

Beside each model and graph, `<name>.expected.pt` holds its `state_dict`, some inputs, and the
results and gradients that stock PyTorch gives for them in float64.
"""

import copy
import pickle
from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import gradkernels.torch as gkt
from gradkernels import hifloat8

FOLDER = Path(__file__).parent / "v1"

ops = torch.ops.gradkernels

POOLING_2D = (3, 2), (2, 1), (1, 0), True, False
POOLING_3D = (2, 3, 2), (1, 2, 2), (1, 1, 0), False, True, 5
CONVOLUTION = {"stride": (1, 2, 1), "padding": (1, 0, 2), "dilation": (1, 1, 2), "groups": 2}
TRANSPOSITION = {"stride": (2, 1, 2), "padding": (0, 1, 1), "output_padding": (1, 0, 0)}
EPS, SWISH_SCALE = 1e-2, 1.702


def swish(z):
    return z * torch.sigmoid(SWISH_SCALE * z)


def bicubic(image, *size, **options):
    return functional.interpolate(image, *size, mode="bicubic", **options)


def pulled_back(function, inputs, cotangent):
    return torch.autograd.grad(function(*inputs), inputs, cotangent, create_graph=True)


class Layers(nn.Module):
    """The differentiable functions, with as few default arguments as possible."""

    def __init__(self):
        super().__init__()
        self.filter = nn.Parameter(torch.empty(6, 2, 3, 2, 3))
        self.bias = nn.Parameter(torch.empty(6))
        self.up_filter = nn.Parameter(torch.empty(4, 2, 2, 3, 2))
        self.up_bias = nn.Parameter(torch.empty(2))
        self.gamma = nn.Parameter(torch.empty(4))
        self.beta = nn.Parameter(torch.empty(4))

    def shared(self, library, x, image):
        return (
            library.conv3d(x, self.filter, self.bias, **CONVOLUTION),
            library.conv_transpose3d(x, self.up_filter, self.up_bias, **TRANSPOSITION),
            library.avg_pool2d(image, *POOLING_2D),
            library.avg_pool3d(x, *POOLING_3D),
            library.group_norm(x, 2, self.gamma, self.beta),
        )

    def forward(self, x, image):
        return (
            *self.shared(gkt, x, image),
            gkt.group_norm_swish(x, 2, self.gamma, self.beta, EPS, SWISH_SCALE),
            gkt.interpolate_bicubic(image, (7, 4), align_corners=True),
            gkt.interpolate_bicubic(image, scale_factor=(0.7, 1.3), antialias=True),
        )

    def stock(self, x, image):
        return (
            *self.shared(functional, x, image),
            swish(functional.group_norm(x, 2, self.gamma, self.beta, EPS)),
            bicubic(image, (7, 4), align_corners=True),
            bicubic(image, scale_factor=(0.7, 1.3), antialias=True),
        )


class Gradients(nn.Module):
    """The gradient operators, called by name. A graph leaves out what is left to a default."""

    def __init__(self):
        super().__init__()
        self.filter = nn.Parameter(torch.empty(6, 3, 2, 3, 2))
        self.gamma = nn.Parameter(torch.empty(4))
        self.beta = nn.Parameter(torch.empty(4))

    @staticmethod
    def inputs():
        x, image = torch.randn(2, 4, 3, 5, 4), torch.randn(2, 2, 6, 5)
        results = (
            functional.conv3d(x, torch.ones(6, 2, 3, 2, 3), **CONVOLUTION),
            functional.avg_pool2d(image, *POOLING_2D),
            functional.avg_pool3d(x, *POOLING_3D),
            bicubic(image, (7, 4)),
            x,
        )
        return x, image, *map(torch.randn_like, results)

    def forward(self, x, image, convolved, pooled_2d, pooled_3d, resized, normalised):
        last, dy = x.movedim(1, -1), convolved.movedim(1, -1)
        window = (1, 1, 2, 1, 1), (1, 1, 0, 0, 2, 2), (1, 1, 1, 2, 1), 2
        affine = self.gamma, self.beta
        _, mean, rstd = ops.group_norm_swish(x, *affine, 2, "NCDHW", EPS, SWISH_SCALE)
        return (
            ops.conv3d_backprop_input(last.shape, self.filter, dy, *window),
            ops.conv3d_backprop_filter(last, self.filter.shape, dy, *window),
            ops._channel_sum(convolved),
            ops._channel_sum(dy, "NDHWC"),
            ops.avg_pool2d_grad(pooled_2d, image, *POOLING_2D),
            ops.avg_pool3d_grad(pooled_3d, x, *POOLING_3D),
            ops.resize_bicubic_grad(resized, image),
            *ops.group_norm_swish_grad(normalised, mean, rstd, x, *affine, 2, "NCDHW", SWISH_SCALE),
            mean,
            rstd,
        )

    def stock(self, x, image, convolved, pooled_2d, pooled_3d, resized, normalised):
        def convolve(x, filter):
            return functional.conv3d(x, filter.movedim(-1, 1), **CONVOLUTION)

        def normalise(x, gamma, beta):
            return swish(functional.group_norm(x, 2, gamma, beta, EPS))

        dx, dw = pulled_back(convolve, (x, self.filter), convolved)
        variance, mean = torch.var_mean(x.reshape(len(x), 2, -1), -1, correction=0)
        return (
            dx.movedim(1, -1),
            dw,
            convolved.sum((0, 2, 3, 4)),
            convolved.sum((0, 2, 3, 4)),
            *pulled_back(lambda t: functional.avg_pool2d(t, *POOLING_2D), [image], pooled_2d),
            *pulled_back(lambda t: functional.avg_pool3d(t, *POOLING_3D), [x], pooled_3d),
            *pulled_back(lambda t: bicubic(t, (7, 4)), [image], resized),
            *pulled_back(normalise, (x, self.gamma, self.beta), normalised),
            mean,
            (variance + EPS).rsqrt(),
        )


def randomised(model):
    """No weight is left at 0 or 1, where losing it would not show."""
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.2 if parameter.ndim > 1 else 1.0)
    return model


def write_expected(name, model, inputs, method="forward", folder=FOLDER):
    wide = copy.deepcopy(model).double()
    leaves = [tensor.double().requires_grad_() for tensor in inputs]
    results = getattr(wide, method)(*leaves)
    results = results if isinstance(results, tuple) else (results,)
    cotangents = [torch.randn(result.shape) for result in results]
    torch.autograd.backward(results, [cotangent.double() for cotangent in cotangents])
    expected = {
        "state_dict": dict(model.state_dict()),
        "inputs": inputs,
        "cotangents": cotangents,
        "results": [result.detach() for result in results],
        "input_gradients": [leaf.grad for leaf in leaves],
        "parameter_gradients": {key: value.grad for key, value in wide.named_parameters()},
    }
    torch.save(expected, folder / f"{name}.expected.pt")


def exported(model, inputs, **options):
    program = torch.export.export(model, inputs, **options)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds the paths of the machine that exports.
    return program


def write_graphs():
    """Writes nothing unless the graphs name every operator, as they do with the release."""
    layers, gradients = randomised(Layers()), randomised(Gradients())
    inputs, batch = Gradients.inputs(), {0: torch.export.Dim("batch")}
    larger = tuple(torch.randn(3, *tensor.shape[1:]) for tensor in inputs[:2])
    graphs = {
        "layers": (exported(layers, inputs[:2], dynamic_shapes=[batch] * 2), layers, larger),
        "gradients": (exported(gradients, inputs, strict=True), gradients, inputs),
    }
    nodes = [node for program, _, _ in graphs.values() for node in program.graph.nodes]
    named = {node.target.name() for node in nodes if hasattr(node.target, "name")}
    defined = {n for n in torch._C._dispatch_get_all_op_names() if n.startswith("gradkernels::")}
    if defined - named:
        raise SystemExit(f"not the release: no graph names {sorted(defined - named)}")
    FOLDER.mkdir(exist_ok=True)
    for name, (program, model, tensors) in graphs.items():
        torch.export.save(program, FOLDER / f"{name}.pt2")
        write_expected(name, model, tensors, "stock")


def with_torch_convolutions(block):
    """The same keys and values, with fewer of MONAI's classes for a pickle to name."""
    for name, child in list(block.named_children()):
        if type(child).__name__ == "Convolution":
            setattr(block, name, nn.Sequential(OrderedDict(child.named_children())))
    return block


def write_models():
    from monai.networks.blocks import Swish
    from monai.networks.nets.autoencoderkl import AEKLResBlock
    from monai.networks.nets.diffusion_model_unet import DiffusionUNetResnetBlock

    sequential = nn.Sequential(
        nn.GroupNorm(2, 4),
        nn.SiLU(),
        nn.Conv3d(4, 6, 3, padding=1),
        nn.Sequential(nn.GroupNorm(3, 6, EPS), Swish(SWISH_SCALE)),
        nn.GroupNorm(1, 6, affine=False),
        nn.SiLU(),
    )
    autoencoder = AEKLResBlock(3, 4, 2, EPS, 6)
    diffusion = DiffusionUNetResnetBlock(3, 4, 5, 6, norm_num_groups=2)
    x, embedding = torch.randn(2, 4, 3, 5, 4), torch.randn(2, 5)
    for name, model, inputs in (
        ("sequential", sequential, (x,)),
        ("autoencoder_block", with_torch_convolutions(autoencoder), (x,)),
        ("diffusion_block", with_torch_convolutions(diffusion), (x, embedding)),
    ):
        write_expected(name, randomised(model), inputs)
        torch.save(gkt.fuse(model), FOLDER / f"{name}.pt")
    torch.save(diffusion.nonlinearity, FOLDER / "embedding_activation.pt")


def write_hifloat8():
    import en_dtypes

    codes = np.arange(256, dtype=np.uint8).reshape(16, 16)
    in_numpy, in_torch = hifloat8.from_bits(codes), hifloat8.from_bits(torch.from_numpy(codes))
    (FOLDER / "hifloat8_numpy.pickle").write_bytes(pickle.dumps(in_numpy))
    (FOLDER / "hifloat8_torch.pickle").write_bytes(pickle.dumps(in_torch))
    torch.save(in_torch, FOLDER / "hifloat8_torch.pt")
    values = hifloat8.decode(in_numpy)
    np.testing.assert_array_equal(values, codes.view(en_dtypes.hifloat8).astype(np.float32))
    header = "The value of each code: a row for each high digit, a column for each low one."
    np.savetxt(FOLDER / "hifloat8_values.txt", values, "%.17g", header=header)


if __name__ == "__main__":
    torch.manual_seed(0)
    write_graphs()
    write_models()
    write_hifloat8()
