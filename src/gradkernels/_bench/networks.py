"""Whole models from MONAI and diffusers, small enough to train on a CPU. Nothing is downloaded."""

from collections.abc import Callable
from typing import Any, NamedTuple

from gradkernels._core.arguments import Shape
from gradkernels._core.arrays import Array


class Network(NamedTuple):
    """How to build a model and get one tensor out of it."""

    packages: tuple[str, ...]
    sample: Shape
    """An input, without its batch axis."""
    build: Callable[[], Any]
    predict: Callable[[Any, Array], Array]


def _diffusion_unet() -> Any:
    from monai.networks.nets.diffusion_model_unet import DiffusionModelUNet

    return DiffusionModelUNet(
        spatial_dims=3,
        in_channels=1,
        out_channels=1,
        num_res_blocks=1,
        channels=(32, 64),
        attention_levels=(False, False),
        num_head_channels=64,
        resblock_updown=True,
    )


def _video_vae() -> Any:
    import diffusers

    build: Any = diffusers.AutoencoderKLCogVideoX
    return build(block_out_channels=(32, 32, 64, 64), layers_per_block=1, latent_channels=4)


def _segresnet() -> Any:
    from monai.networks.nets.segresnet import SegResNet

    return SegResNet(init_filters=16, in_channels=4, out_channels=3)


NETWORKS = {
    "DiffusionModelUNet": Network(
        ("monai", "einops"),
        (1, 32, 32, 16),
        _diffusion_unet,
        lambda net, x: net(x, x.new_full([len(x)], 500)),
    ),
    "CogVideoX VAE": Network(
        ("diffusers",), (3, 9, 64, 64), _video_vae, lambda net, x: net(x).sample
    ),
    "SegResNet": Network(("monai",), (4, 48, 48, 32), _segresnet, lambda net, x: net(x)),
}
