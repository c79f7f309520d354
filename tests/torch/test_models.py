"""Every parameter's gradient in small versions of real models, against stock PyTorch's."""

import copy

import pytest
import torch

import gradkernels.torch as gkt
from tests.torch.helpers import cotangent


def diffusion_unet():
    from monai.networks.nets import DiffusionModelUNet

    model = DiffusionModelUNet(
        3, 1, 1, num_res_blocks=1, channels=(8, 16), attention_levels=(False, False),
        norm_num_groups=4, num_head_channels=16, resblock_updown=True,
    )  # fmt: skip
    return model, (2, 1, 8, 8, 4), lambda model, x: model(x, torch.tensor([3, 500]))


def video_autoencoder():
    from diffusers import AutoencoderKLCogVideoX

    model = AutoencoderKLCogVideoX(
        block_out_channels=(8, 8, 16, 16), layers_per_block=1, latent_channels=4, norm_num_groups=2
    )
    return model, (2, 3, 5, 16, 16), lambda model, x: model(x).sample


def segmentation_network():
    from monai.networks.nets import SegResNet

    model = SegResNet(
        init_filters=8, in_channels=4, out_channels=3, blocks_down=(1, 1), blocks_up=(1,)
    )
    return model, (2, 4, 8, 8, 8), lambda model, x: model(x)


UNACTIVATED = {
    diffusion_unet: lambda model: 1,  # The norm before its attention.
    # The decoder's norms are scaled by a convolution of the latents before they are activated.
    video_autoencoder: lambda model: sum(
        isinstance(it, torch.nn.GroupNorm) for it in model.decoder.modules()
    ),
    segmentation_network: lambda model: 0,
}
"""For each model, how many of its group norms no activation follows at once."""


def gradients(model, apply, x):
    y = apply(model, x)
    names, parameters = zip(*model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(y, parameters, cotangent(y)), strict=True))


@pytest.mark.parametrize("build", [diffusion_unet, video_autoencoder, segmentation_network])
@pytest.mark.parametrize(
    "memory_format", [torch.contiguous_format, torch.channels_last_3d], ids=str
)
def test_every_parameters_gradient(no_rules, build, memory_format):
    model, shape, apply = build()
    with torch.no_grad():  # Layers that start at zero would hide all that lies before them.
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    x = torch.randn(shape)
    expected = gradients(copy.deepcopy(model), apply, x)

    for parameter in model.parameters():
        if parameter.ndim == 5:
            parameter.data = parameter.data.contiguous(memory_format=memory_format)
    with gkt.enable():
        results = gradients(gkt.fuse(model), apply, x.contiguous(memory_format=memory_format))

    report = gkt.report()
    assert {row.reason for row in report.rows} == {""}
    assert report.count("convolution_backward") >= 9
    assert (report.count("group_norm_swish_grad") > 0) == (build is not segmentation_network)
    assert (report.count("norm_grad") > 0) == (build is segmentation_network)
    assert report.count("native_group_norm") == UNACTIVATED[build](model)
    # Both sides round to float32 in each of dozens of layers. A bias ahead of a norm with one
    # channel in a group has a gradient that cancels to zero, so it is judged against the others.
    typical = torch.stack([gradient.norm() for gradient in expected.values()]).median()
    for name, wanted in expected.items():
        assert (results[name] - wanted).norm() <= 1e-4 * max(wanted.norm(), typical), name
