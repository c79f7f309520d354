"""The suites of single layers, taken from real models.

Each has the channels and attributes of its model. The first shape is a crop that a small CPU
measures in seconds; the second is a size that such a model trains at, and is what a GPU runs.
"""

from dataclasses import replace
from typing import Any

from gradkernels._bench.cases import Named, Suite
from gradkernels._bench.layers.convolution import Conv, Conv1d, Conv2d, Conv3d
from gradkernels._bench.layers.norm import GroupNorm, Norm
from gradkernels._bench.layers.resampling import AdaptivePool, AvgPool, Bicubic, MaxPool, Resize
from gradkernels._core.arguments import Shape


def _same(x: Shape, out_channels: int, kernel: Shape = (3,), **others: Any) -> Conv:
    """A convolution of x's rank, padded so that at stride 1 it keeps the spatial sizes."""
    layer = (Conv1d, Conv2d, Conv3d)[len(x) - 3](x, out_channels, kernel, **others)
    return replace(layer, padding=tuple(layer.dilation[0] * (taps // 2) for taps in kernel))


def _causal(x: Shape, out_channels: int) -> Conv:
    """A video VAE's 3×3×3 convolution. The model pads time itself, with earlier frames."""
    return Conv3d(x, out_channels, (3,), padding=(0, 1, 1))


_CONV_3X3X3 = (
    Named("nnU-Net 64", _same((2, 64, 24, 24, 24), 64), (2, 64, 64, 64, 64)),
    Named("nnU-Net 32", _same((1, 32, 48, 48, 48), 32), (2, 32, 128, 128, 128)),
    Named("SegResNet 16", _same((1, 16, 48, 64, 64), 16), (1, 16, 144, 224, 224)),
    Named("Wan VAE 96", Conv3d((2, 96, 6, 34, 34), 96, (3,)), (2, 96, 6, 258, 258)),
    Named("CogVideoX 128", _causal((2, 128, 7, 32, 32), 128), (1, 128, 11, 256, 256)),
    Named("DenseNet 128>32", _same((2, 128, 24, 24, 24), 32), (16, 128, 24, 24, 24)),
    Named("diffusion 256", _same((2, 256, 10, 14, 10), 256), (4, 256, 20, 28, 20)),
)

_CONV_GENERAL = (
    Named("stride 2", _same((2, 32, 48, 48, 48), 64, stride=(2,)), (2, 32, 128, 128, 128)),
    Named(
        "R3D stem",
        _same((2, 3, 8, 112, 112), 64, (3, 7, 7), stride=(1, 2, 2)),
        (24, 3, 16, 112, 112),
    ),
    Named("pointwise", Conv3d((2, 128, 24, 24, 24), 64, (1,)), (2, 128, 64, 64, 64)),
    Named("temporal", _same((2, 320, 8, 16, 16), 320, (3, 1, 1)), (2, 320, 16, 64, 64)),
    Named("spatial", _same((2, 64, 8, 56, 56), 64, (1, 3, 3)), (24, 64, 16, 56, 56)),
    Named("dilated", _same((2, 32, 32, 32, 32), 32, dilation=(2,)), (2, 32, 96, 96, 96)),
)

_CONV_THIN = (
    Named("X3D depthwise", _same((2, 54, 8, 56, 56), 54, groups=54), (16, 54, 16, 56, 56)),
    Named("ResNeXt grouped", _same((2, 128, 8, 28, 28), 128, groups=32), (32, 128, 8, 28, 28)),
    Named("1 input channel", _same((2, 1, 64, 64, 64), 32), (2, 1, 128, 128, 128)),
    Named("RGB output", _causal((2, 128, 7, 48, 48), 3), (1, 128, 11, 256, 256)),
)

_CONV_LARGE = (
    Named("CogVideoX full", _causal((1, 128, 11, 256, 256), 128), (1, 128, 11, 480, 720)),
)

_CONV_2D = (
    Named("ResNet 64", _same((8, 64, 56, 56), 64), (256, 64, 56, 56)),
    Named("ResNet 256", _same((8, 256, 14, 14), 256), (256, 256, 14, 14)),
    Named("U-Net 64", _same((1, 64, 192, 192), 64), (8, 64, 512, 512)),
    Named("SD VAE 128", _same((1, 128, 128, 128), 128), (4, 128, 512, 512)),
    Named("SD UNet 320", _same((2, 320, 32, 32), 320), (32, 320, 64, 64)),
    Named("SD UNet 1280", _same((2, 1280, 8, 8), 1280), (64, 1280, 8, 8)),
)

_CONV_2D_GENERAL = (
    Named("ResNet stride 2", _same((8, 64, 56, 56), 128, stride=(2,)), (256, 64, 56, 56)),
    Named("ResNet stem", _same((4, 3, 224, 224), 64, (7,), stride=(2,)), (256, 3, 224, 224)),
    Named("ResNet pointwise", Conv2d((8, 256, 56, 56), 64, (1,)), (256, 256, 56, 56)),
    Named("ConvNeXt depthwise", _same((8, 96, 56, 56), 96, (7,), groups=96), (128, 96, 56, 56)),
    Named("ViT patches", Conv2d((4, 3, 224, 224), 768, (16,), (16,)), (256, 3, 224, 224)),
    Named("DeepLab dilated", _same((2, 320, 33, 33), 256, dilation=(6,)), (16, 320, 33, 33)),
)

_CONV_1D = (
    Named("Whisper mel", _same((2, 80, 3000), 384), (64, 80, 3000)),
    Named("Whisper stride 2", _same((1, 384, 3000), 384, stride=(2,)), (64, 384, 3000)),
    Named("HiFi-GAN 7", _same((2, 128, 2048), 128, (7,)), (16, 128, 2048)),
    Named("HiFi-GAN dilated", _same((2, 64, 4096), 64, (11,), dilation=(5,)), (16, 64, 4096)),
    Named("Conformer depthwise", _same((8, 512, 400), 512, (31,), groups=512), (64, 512, 400)),
)

_AVG_POOL = (
    Named("DenseNet 2/2", AvgPool((2, 128, 24, 24, 24), (2,)), (16, 128, 24, 24, 24)),
    Named("large 2/2", AvgPool((2, 64, 32, 64, 64), (2,)), (2, 64, 64, 128, 128)),
    Named("video 1x2x2", AvgPool((1, 128, 9, 64, 64), (1, 2, 2)), (1, 128, 9, 256, 256)),
    Named("overlap 3/2", AvgPool((2, 32, 32, 56, 56), (3,), (2,), (1,)), (16, 32, 32, 56, 56)),
    Named(
        "overlap 3/1",
        AvgPool((2, 32, 16, 56, 56), (3,), (1,), (1,), count_include_pad=False),
        (32, 32, 16, 56, 56),
    ),
    Named("global", AvgPool((8, 512, 4, 7, 7), (4, 7, 7), (1,)), (256, 512, 4, 7, 7)),
)

_BICUBIC = (
    Named("features x2", Bicubic((4, 64, 64, 64), (128,)), (64, 64, 64, 64)),
    Named("large x2", Bicubic((4, 64, 128, 128), (256,)), (32, 64, 128, 128)),
    Named("super-res x4", Bicubic((8, 3, 128, 128), (512,)), (64, 3, 128, 128)),
    Named("CLIP input", Bicubic((8, 3, 512, 512), (224,)), (64, 3, 512, 512)),
    Named("DINOv2 position", Bicubic((1, 768, 37, 37), (16,)), (1, 1536, 37, 37)),
    Named(
        "aligned corners",
        Bicubic((2, 128, 33, 33), (97, 129), align_corners=True),
        (32, 128, 33, 33),
    ),
)

_RESAMPLING = (
    Named("trilinear x2", Resize((1, 32, 32, 32, 32), (64,)), (8, 32, 32, 32, 32)),
    Named("VAE nearest", Resize((1, 256, 64, 64), (128,), "nearest"), (32, 256, 64, 64)),
    Named("DeepLab bilinear", Resize((2, 64, 33, 33), (129,), "linear", True), (16, 256, 33, 33)),
    Named("adaptive 3D", AdaptivePool((2, 128, 9, 30, 30), (4, 7, 7)), (32, 128, 9, 30, 30)),
    Named("U-Net max 2/2", MaxPool((1, 32, 64, 64, 64), (2,)), (2, 32, 128, 128, 128)),
    Named("ResNet max 3/2", MaxPool((8, 64, 112, 112), (3,), (2,), (1,)), (256, 64, 112, 112)),
)

_GROUP_NORM = (
    Named("SD UNet top", GroupNorm((2, 320, 64, 64), 32), (32, 320, 64, 64)),
    Named("SD UNet bottom", GroupNorm((8, 1280, 8, 8), 32), (64, 1280, 8, 8)),
    Named("SD VAE", GroupNorm((2, 128, 256, 256), 32), (4, 128, 512, 512)),
    Named("video VAE", GroupNorm((1, 128, 9, 64, 64), 32), (1, 128, 9, 256, 256)),
    Named("SegResNet", GroupNorm((1, 16, 96, 112, 96), 8), (1, 16, 144, 224, 224)),
)

_NORM = (
    Named(
        "nnU-Net instance",
        Norm((1, 32, 64, 64, 64), "instance", "leaky_relu"),
        (2, 32, 128, 128, 128),
    ),
    Named("UNet PReLU", Norm((2, 16, 48, 48, 48), "instance", "prelu"), (4, 16, 96, 96, 96)),
    Named("SegResNet ReLU", Norm((1, 32, 48, 64, 64), "group", "relu", 8), (1, 32, 72, 112, 112)),
    Named("ResNet batch", Norm((16, 64, 56, 56), "batch", "relu"), (256, 64, 56, 56)),
    Named("ResNet evaluation", Norm((8, 256, 28, 28), "running", "relu"), (256, 256, 28, 28)),
    Named("Wan VAE RMS", Norm((1, 96, 4, 96, 96), "rms", "swish"), (1, 96, 4, 480, 832)),
    # The transformers keep channels last: 8×197×768 and 8×3136×96.
    Named("ViT-B layer", Norm((8, 768, 197), "layer"), (256, 768, 197)),
    Named("Swin layer", Norm((8, 96, 3136), "layer"), (128, 96, 3136)),
    Named("ConvNeXt layer", Norm((8, 96, 56, 56), "layer"), (128, 96, 56, 56)),
)

SUITES = {
    "conv-3x3x3": Suite("3×3×3 convolutions at stride 1", _CONV_3X3X3),
    "conv-general": Suite("strided, dilated, pointwise and flat convolutions", _CONV_GENERAL),
    "conv-thin": Suite("convolutions with few channels in a group", _CONV_THIN),
    "conv-2d": Suite("2D convolutions of 3×3 at stride 1", _CONV_2D),
    "conv-2d-general": Suite("other 2D convolutions", _CONV_2D_GENERAL),
    "conv-1d": Suite("1D convolutions of speech models", _CONV_1D),
    "avg-pool": Suite("average pooling", _AVG_POOL),
    "bicubic": Suite("bicubic resizing, up and down", _BICUBIC),
    "resampling": Suite("other resizing, adaptive pooling and max pooling", _RESAMPLING),
    "group-norm": Suite("GroupNorm followed by Swish", _GROUP_NORM),
    "norm": Suite("other normalisations, each with its activation", _NORM),
    "conv-large": Suite("a video VAE's convolution, not cropped", _CONV_LARGE, by_default=False),
}
