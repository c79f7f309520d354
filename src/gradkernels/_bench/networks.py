"""The suites of PyTorch modules: whole models, and layers that are easy to be slow on.

The models are from MONAI, diffusers and `classifiers.py`. All suites but one are small enough to
train on a CPU. Nothing is downloaded.
"""

import importlib
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from gradkernels._bench.cases import Suite
from gradkernels._core.arguments import Shape
from gradkernels._core.arrays import Array
from gradkernels._core.dtypes import DType


class Network(NamedTuple):
    """How to build a model and get one tensor out of it."""

    x: Shape
    """The input's shape; the largest, if it varies."""
    build: Callable[[], Any]
    predict: Callable[[Any, Array], Array] = lambda net, x: net(x)
    packages: tuple[str, ...] = ()
    """The packages that `build` imports, besides torch."""
    is_inner: bool = True
    """Whether it stands for a part of a larger model, so that its input has a gradient too."""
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


def _imported(module: str, name: str, x: Shape, *arguments: Any, **options: Any) -> Network:
    """The whole model `module.name(*arguments, **options)`, for an input of shape `x`."""

    def build() -> Any:
        return getattr(importlib.import_module(module), name)(*arguments, **options)

    return Network(x, build, packages=(module.partition(".")[0],), is_inner=False)


_monai, _diffusers = partial(_imported, "monai.networks.nets"), partial(_imported, "diffusers")


def _decoder(name: str, latents: Shape, **options: Any) -> Network:
    """The decoder of one of diffusers' autoencoders."""
    whole = _diffusers(name, latents, **options)
    return whole._replace(predict=lambda net, x: net.decode(x).sample)


def _models(n: int) -> dict[str, Network]:
    """Three smaller models, at batch `n`."""
    levels = {"channels": (32, 64), "attention_levels": (False, False), "num_res_blocks": 1}
    blocks = levels | {"num_head_channels": 64, "resblock_updown": True}
    unet = _monai("DiffusionModelUNet", (n, 1, 32, 32, 16), 3, 1, 1, **blocks)
    video = {"block_out_channels": (32, 32, 64, 64), "layers_per_block": 1, "latent_channels": 4}
    vae = _diffusers("AutoencoderKLCogVideoX", (n, 3, 9, 64, 64), **video)
    return {
        "DiffusionModelUNet": unet._replace(
            predict=lambda net, x: net(x, x.new_full([len(x)], 500)), packages=("monai", "einops")
        ),
        "CogVideoX VAE": vae._replace(predict=lambda net, x: net(x).sample),
        "SegResNet": _monai("SegResNet", (n, 4, 48, 48, 32), 3, 16, 4, 3),
    }


def _networks(n: int) -> dict[str, Network]:
    """Medical networks, and the decoders of image and video autoencoders, at batch `n`."""
    levels = {"kernel_size": [3] * 4, "strides": [1, 2, 2, 2], "upsample_kernel_size": [2] * 3}
    video = {"block_out_channels": (32, 64, 64, 128), "layers_per_block": 1, "latent_channels": 4}
    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * 3,
        "up_block_types": ["UpDecoderBlock2D"] * 3,
        "block_out_channels": (64, 128, 256),
    }
    return {
        "nnU-Net": _monai(
            "DynUNet", (n, 1, 48, 48, 48), 3, 1, 14, **levels, filters=[32, 64, 128, 256]
        ),
        "SegResNet": _monai("SegResNet", (n, 4, 48, 64, 48), 3, 16, 4, 3),
        "ResNet-18 3D": _monai("resnet18", (n, 1, 32, 48, 48), n_input_channels=1, num_classes=2),
        "U-Net 2D": _monai("BasicUNet", (n, 1, 160, 160), 2, 1, 4, (32, 64, 128, 256, 512, 32)),
        "CogVideoX VAE": _decoder("AutoencoderKLCogVideoX", (n, 4, 3, 8, 8), **video),
        "Wan VAE": _decoder("AutoencoderKLWan", (n, 16, 2, 10, 10), base_dim=32, num_res_blocks=1),
        "SD VAE": _decoder("AutoencoderKL", (n, 4, 24, 24), **blocks, layers_per_block=1),
    }


def _thin_networks(images: int, volumes: int) -> dict[str, Network]:
    """Networks of pointwise and depthwise layers, at a batch of so many images or volumes."""

    def classifier(name: str) -> Network:
        return _imported("gradkernels._bench.classifiers", name, (images, 3, 224, 224))

    return {
        "ResNet-50": classifier("resnet_50"),
        "EfficientNet-B0": classifier("efficientnet_b0"),
        "MobileNetV3": classifier("mobilenet_v3"),
        "ConvNeXt-nano": classifier("convnext_nano"),
        "MedNeXt": _monai("MedNextS", (volumes, 1, 32, 48, 48), in_channels=1, out_channels=4),
    }


def _full_size_networks() -> dict[str, Network]:
    """Networks at the sizes that people train on a GPU."""
    levels = {"kernel_size": [3] * 6, "strides": [1, *[2] * 5], "upsample_kernel_size": [2] * 5}
    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        "up_block_types": ["UpDecoderBlock2D"] * 4,
        "block_out_channels": (128, 256, 512, 512),
    }
    return {
        "nnU-Net": _monai("DynUNet", (2, 1, 128, 128, 128), 3, 1, 14, **levels),
        "SegResNet": _monai("SegResNet", (1, 4, 160, 160, 128), 3, 16, 4, 3),
        "SD VAE": _decoder("AutoencoderKL", (4, 4, 32, 32), **blocks, layers_per_block=2),
        "U-Net 2D": _monai("BasicUNet", (8, 1, 512, 512), 2, 1, 4, (32, 64, 128, 256, 512, 32)),
        "Wan VAE": _decoder("AutoencoderKLWan", (1, 16, 2, 32, 32)),
        "CogVideoX VAE": _decoder("AutoencoderKLCogVideoX", (1, 16, 3, 20, 20)),
        "MedNeXt": _monai("MedNextS", (1, 1, 96, 96, 96), in_channels=1, out_channels=4),
        "DenseNet 3D": _monai("DenseNet121", (16, 1, 96, 96, 96), 3, 1, 2),
        "ResNet-50": _thin_networks(64, 1)["ResNet-50"],
    }


def _sequence(*layers: tuple[Any, ...]) -> Callable[[], Any]:
    """A builder of an `nn.Sequential`. Each layer is the name of its class, and its arguments."""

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

_suite = partial(Suite, by_default=False, direction="step", dtypes=(DType.FLOAT32, DType.BFLOAT16))

NETWORK_SUITES = {
    "training": _suite("training steps of seven networks at batch 2", _networks(2)),
    "inference": _suite("their forwards at batch 1", _networks(1), direction="forward"),
    "thin-training": _suite(
        "training steps of five networks of pointwise and depthwise layers", _thin_networks(4, 2)
    ),
    "thin-inference": _suite(
        "their forwards at batch 1", _thin_networks(1, 1), direction="forward"
    ),
    "models": _suite("training steps of three smaller models at batch 2", _models(2)),
    "models-batch-1": _suite("the same at batch 1, where PyTorch is slower", _models(1)),
    "gpu-training": _suite(
        "training steps of nine networks at a GPU's sizes",
        _full_size_networks(),
        dtypes=(DType.BFLOAT16,),
    ),
    "awkward": _suite("layers with little work for each plan, table or call", _AWKWARD),
}
