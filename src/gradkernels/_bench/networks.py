"""Programs that are timed under PyTorch: whole models, and layers that are easy to be slow on.

The models are from MONAI and diffusers, small enough to train on a CPU. Nothing is downloaded.
"""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from gradkernels._core.arguments import Shape
from gradkernels._core.arrays import Array


class Network(NamedTuple):
    """How to build a model and get one tensor out of it."""

    x: Shape
    """The input's shape; the largest, if it varies."""
    build: Callable[[], Any]
    predict: Callable[[Any, Array], Array] = lambda net, x: net(x)
    packages: tuple[str, ...] = ()
    is_inner: bool = True
    """It stands for a part of a larger model, so its input has a gradient too."""
    shortest_side: int | None = None
    """If set, each spatial size varies from this up."""
    shapes_per_step: int = 1
    recur: bool = True
    """Whether each step has the same shapes as the one before, or new ones."""

    def steps(self) -> Iterator[Sequence[Shape]]:
        """The input shapes of each step, without end, and the same on every call."""
        sides = [range(self.shortest_side or size, size + 1) for size in self.x[2:]]
        shapes = [(*self.x[:2], *spatial) for spatial in itertools.product(*sides)]
        random.Random(0).shuffle(shapes)
        stream = itertools.cycle(shapes[: self.shapes_per_step] if self.recur else shapes)
        while True:
            yield list(itertools.islice(stream, self.shapes_per_step))


class NetworkSuite(NamedTuple):
    """Networks, by name, whose speed-ups are averaged together."""

    summary: str
    networks: dict[str, Network]
    trains: bool = True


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


def _models(batch: int) -> dict[str, Network]:
    return {
        "DiffusionModelUNet": Network(
            (batch, 1, 32, 32, 16),
            _diffusion_unet,
            lambda net, x: net(x, x.new_full([len(x)], 500)),
            ("monai", "einops"),
            is_inner=False,
        ),
        "CogVideoX VAE": Network(
            (batch, 3, 9, 64, 64),
            _video_vae,
            lambda net, x: net(x).sample,
            ("diffusers",),
            is_inner=False,
        ),
        "SegResNet": Network(
            (batch, 4, 48, 48, 32), _segresnet, packages=("monai",), is_inner=False
        ),
    }


def _monai(name: str, x: Shape, *arguments: Any, **options: Any) -> Network:
    def build() -> Any:
        from monai.networks import nets

        return getattr(nets, name)(*arguments, **options)

    return Network(x, build, packages=("monai",), is_inner=False)


def _decoder(name: str, latents: Shape, **options: Any) -> Network:
    def build() -> Any:
        import diffusers

        return getattr(diffusers, name)(**options)

    return Network(latents, build, lambda net, x: net.decode(x).sample, ("diffusers",), False)


def _networks(n: int) -> dict[str, Network]:
    """Medical networks, and the decoders of image and video autoencoders."""
    levels = {"kernel_size": [3] * 4, "strides": [1, 2, 2, 2], "upsample_kernel_size": [2] * 3}
    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * 3,
        "up_block_types": ["UpDecoderBlock2D"] * 3,
    }
    return {
        "nnU-Net": _monai(
            "DynUNet", (n, 1, 48, 48, 48), 3, 1, 14, **levels, filters=[32, 64, 128, 256]
        ),
        "SegResNet": _monai("SegResNet", (n, 4, 48, 64, 48), 3, 16, 4, 3),
        "ResNet-18 3D": _monai("resnet18", (n, 1, 32, 48, 48), n_input_channels=1, num_classes=2),
        "U-Net 2D": _monai("BasicUNet", (n, 1, 160, 160), 2, 1, 4, (32, 64, 128, 256, 512, 32)),
        "CogVideoX VAE": _decoder(
            "AutoencoderKLCogVideoX",
            (n, 4, 3, 8, 8),
            block_out_channels=(32, 64, 64, 128),
            layers_per_block=1,
            latent_channels=4,
        ),
        "Wan VAE": _decoder("AutoencoderKLWan", (n, 16, 2, 10, 10), base_dim=32, num_res_blocks=1),
        "SD VAE": _decoder(
            "AutoencoderKL",
            (n, 4, 24, 24),
            **blocks,
            block_out_channels=(64, 128, 256),
            layers_per_block=1,
        ),
    }


def _sequence(*layers: tuple[Any, ...]) -> Callable[[], Any]:
    """Builds an `nn.Sequential`. Each layer is the name of its class, and its arguments."""

    def build() -> Any:
        from torch import nn

        return nn.Sequential(*(getattr(nn, name)(*arguments) for name, *arguments in layers))

    return build


_SMALL_NETWORK = _sequence(
    ("Conv3d", 8, 32, 3),
    ("GroupNorm", 8, 32),
    ("SiLU",),
    ("Conv3d", 32, 32, 3),
    ("AvgPool3d", 2),
    ("ConvTranspose3d", 32, 8, 2, 2),
)

_AWKWARD = {
    "new shapes": Network(
        (2, 8, 24, 24, 24), _SMALL_NETWORK, shortest_side=8, shapes_per_step=100, recur=False
    ),
    "recurring shapes": Network(
        (2, 16, 13, 13, 13), _sequence(("Conv3d", 16, 16, 3)), shortest_side=8, shapes_per_step=150
    ),
    "filter as input": Network((16, 64, 8, 8, 8), _sequence(("Conv3d", 64, 128, 8))),
    "from one voxel": Network((16, 200, 1, 1, 1), _sequence(("ConvTranspose3d", 200, 64, 8))),
    "sound wave": Network((1, 1, 480_000), _sequence(("AvgPool1d", 160))),
    "whole volume": Network((4, 256, 8, 14, 14), _sequence(("AvgPool3d", (8, 14, 14)))),
    "small GroupNorms": Network((2, 64, 16, 16, 17), _sequence(*[("GroupNorm", 8, 64)] * 4)),
}

NETWORK_SUITES = {
    "training": NetworkSuite("training steps of seven networks at batch 2", _networks(2)),
    "inference": NetworkSuite("their forwards at batch 1", _networks(1), trains=False),
    "models": NetworkSuite("training steps of three smaller models at batch 2", _models(2)),
    "models-batch-1": NetworkSuite("the same at batch 1, where PyTorch is slower", _models(1)),
    "awkward": NetworkSuite("layers with little work for each plan, table or call", _AWKWARD),
}
