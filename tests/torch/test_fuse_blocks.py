"""Whole blocks under `fuse`: classes with a forward of their own, ours and other libraries'."""

import copy
import functools
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

import gradkernels.torch as gkt
from tests.support.checks import assert_accurate, same_bits
from tests.torch.fusing import IMAGE, VIDEO, check, model_step
from tests.torch.helpers import both_formats, last
from tests.torch.layers import WanNorm


class Bottleneck(nn.Module):
    """One in-place activation serves two norms and a sum."""

    def __init__(self, norm=nn.BatchNorm2d):
        super().__init__()
        self.first, self.second, self.third = norm(8), norm(8), norm(8)
        self.mix, self.relu = nn.Conv2d(8, 8, 1), nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.first(x)
        out = self.relu(out)
        out = self.mix(self.relu(self.second(self.mix(out))))
        out = self.third(out)
        out += x
        return self.relu(out)


BOTTLENECK = ["relu", "relu", "residual and relu"]


def negated(method):
    @functools.wraps(method)
    def wrapper(self, x):
        return -method(self, x)

    return wrapper


class Elaborate(Bottleneck):
    """Inheritance, a decorator, a private name, defaults, lists and functions."""

    def __init__(self):
        super().__init__()
        self.__slope = 0.3
        self.norms = nn.ModuleList([nn.GroupNorm(2, 8), nn.RMSNorm(6)])
        self.layers = nn.ModuleList([nn.BatchNorm2d(8), nn.GELU()])

    def __tail(self, x, *, shift=1):
        for layer in self.layers:
            x = layer(x)
        return x + shift

    @negated
    def forward(self, x, count=2):
        x = super().forward(x)
        for index in range(count):
            x = functional.leaky_relu(self.norms[index](x), self.__slope, inplace=True)
        return self.__tail(x)


@both_formats
def test_a_block_with_a_shared_activation(calls, channels_last):
    check(Bottleneck(), last(IMAGE) if channels_last else IMAGE)
    assert calls == BOTTLENECK * 2


def test_a_result_may_change_in_place(calls):
    check(Bottleneck(nn.InstanceNorm2d), IMAGE)
    assert calls == BOTTLENECK * 2


def test_a_method_keeps_its_context(calls):
    check(Elaborate(), IMAGE)
    assert calls == [*BOTTLENECK, "leaky_relu", "leaky_relu", "gelu"] * 2


def test_copies_are_fused_and_independent(calls):
    model = gkt.fuse(nn.Sequential(Bottleneck(), WanNorm(8, 1, 1), nn.SiLU()))
    torch.save(model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model)), loaded
    results = model_step(model, IMAGE)
    assert all(same_bits(model_step(twin, IMAGE), results) for twin in twins)
    assert calls == [*BOTTLENECK, "swish"] * 4


class Choosy(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Bottleneck()

    def forward(self, x):
        return self.block(x) if type(self.block) is Bottleneck else x


class Reflexive(Bottleneck):
    def forward(self, x):
        return super(self.__class__, self).forward(self.relu(self.first(x)))


SCALES = {Bottleneck: 2}


class Tabulated(Choosy):
    def forward(self, x):
        return self.block(x) * SCALES.get(type(self.block), 1)


class Listed(nn.Module):
    kinds = (Bottleneck,)

    def __init__(self):
        super().__init__()
        self.block = Bottleneck()

    def forward(self, x):
        return self.block(x) * (1 + (self.block.__class__ in self.kinds))


@pytest.mark.parametrize("kind", [Choosy, Reflexive, Tabulated, Listed])
def test_a_model_may_compare_its_classes(calls, kind):
    check(kind(), IMAGE)
    assert calls


def test_a_class_that_was_patched_is_read_again(calls, monkeypatch):
    gkt.fuse(Bottleneck())
    monkeypatch.setattr(Bottleneck, "forward", negated(Bottleneck.forward))
    check(Bottleneck(), IMAGE)
    assert calls


class OtherAxis(WanNorm):
    def forward(self, x):
        return functional.normalize(x, dim=2) * self.scale * self.gamma + self.bias


class Overwriting(WanNorm):
    def forward(self, x):
        y = functional.normalize(x, dim=1)
        _ = y.data.clamp_(min=0)
        return y * self.scale * self.gamma + self.bias


@pytest.mark.parametrize(
    "make", [lambda: WanNorm(6), lambda: OtherAxis(8, 1, 1), lambda: Overwriting(8, 1, 1)]
)
def test_what_only_resembles_a_channel_norm_stays(calls, make):
    check(nn.Sequential(make(), nn.SiLU()), IMAGE)
    assert not calls


def test_a_channel_norm_may_have_any_scale(calls):
    rescaled = WanNorm(8, 1, 1)
    rescaled.scale = 2.0
    check(nn.Sequential(rescaled, nn.SiLU()), IMAGE)
    assert calls == ["swish"] * 2


def test_monai_blocks(calls):
    from monai.data import MetaTensor
    from monai.networks import blocks
    from monai.networks.nets.resnet import ResNetBlock

    for block, expected in [
        (blocks.UnetBasicBlock(2, 8, 8, 1, 1, "instance"), ["leaky_relu"] * 2),
        (
            blocks.UnetResBlock(2, 8, 4, 1, 1, "instance"),
            ["leaky_relu", None, "residual and leaky_relu"],
        ),
        (blocks.ResBlock(2, 8, ("group", {"num_groups": 2})), ["relu"] * 2),
        (ResNetBlock(8, 8, 2), ["relu", "residual and relu"]),
        (blocks.Convolution(2, 8, 8, dropout=0.0), ["prelu"]),
    ]:
        calls.clear()
        check(block, IMAGE)
        assert calls == expected * 2
    assert block(MetaTensor(IMAGE[0], meta={"name": "scan"})[None]).meta["name"] == "scan"


def test_diffusers_blocks(calls):
    from diffusers.models.autoencoders import autoencoder_kl_wan as wan
    from diffusers.models.autoencoders.vae import Decoder

    check(wan.WanResidualBlock(8, 4), VIDEO)
    check(wan.WanRMS_norm(6, channel_first=False), IMAGE)
    assert calls == ["swish"] * 4 + [None] * 2
    calls.clear()
    sizes = {"block_out_channels": [4], "layers_per_block": 0, "norm_num_groups": 2}
    decoder = Decoder(8, **sizes, mid_block_add_attention=False)
    expected = copy.deepcopy(decoder).double()(IMAGE.double())
    assert_accurate(gkt.fuse(decoder)(IMAGE), expected)
    assert calls == ["swish"] * 7


def test_blocks_that_share_their_activation_with_a_time_embedding(calls):
    from diffusers.models import resnet
    from diffusers.models.autoencoders import autoencoder_kl_cogvideox as cog
    from diffusers.models.autoencoders import autoencoder_kl_hunyuan_video as hunyuan
    from monai.networks.blocks.segresnet_block import ResBlock
    from monai.networks.nets.autoencoderkl import AEKLResBlock
    from monai.networks.nets.diffusion_model_unet import DiffusionUNetResnetBlock

    sizes, time = {"in_channels": 8, "temb_channels": 5, "groups": 2}, torch.randn(2, 5)
    frames = torch.randn(2, 64, 3, 2, 2), torch.randn(2, 3, 5)
    swish = {"norm": ("group", {"num_groups": 2}), "act": ("swish", {"alpha": 1.5})}
    for block, (x, *others), fused in [
        (resnet.ResnetBlock2D(**sizes, down=True), (IMAGE, time), 2),
        (resnet.ResnetBlock2D(**sizes, time_embedding_norm="scale_shift"), (IMAGE, time), 1),
        (resnet.ResnetBlock2D(**sizes, non_linearity="mish"), (IMAGE, time), 0),
        (resnet.TemporalResnetBlock(64, temb_channels=5), frames, 2),
        (cog.CogVideoXResnetBlock3D(**sizes), (VIDEO, time), 2),
        (cog.CogVideoXResnetBlock3D(**sizes, spatial_norm_dim=8), (VIDEO, time, VIDEO), 0),
        (hunyuan.HunyuanVideoResnetBlockCausal3D(8, groups=2), (VIDEO,), 2),
        (DiffusionUNetResnetBlock(3, 8, 5, 4, up=True, norm_num_groups=2), (VIDEO, time), 2),
        (AEKLResBlock(2, 8, 2, 1e-6, 4), (IMAGE,), 2),
        (ResBlock(1, 8, **swish), (IMAGE[..., 0],), 2),
    ]:
        calls.clear()
        check(Given(block, others), x)
        assert calls == ["swish"] * fused * 2


class Given(nn.Module):
    """A block with its further inputs, and only its first result."""

    def __init__(self, block, others):
        super().__init__()
        self.block, self.others = block, others

    def forward(self, x):
        y = self.block(x, *(it.to(x.dtype) for it in self.others))
        return y[0] if isinstance(y, tuple) else y


def test_fuse_can_tell_what_it_did(capsys):
    typed = {}
    exec("def forward(self, x): return self.relu(self.first(x))", typed)
    model = nn.ModuleDict(
        {
            "plain": Elaborate(),
            "block": Bottleneck(),
            "spare": nn.ModuleDict({"norms": nn.Sequential(nn.GroupNorm(2, 8), nn.Tanh())}),
            "typed": type("Typed", (Bottleneck,), {"forward": typed["forward"]})(),
            "row": nn.Sequential(
                *(nn.GroupNorm(2, 8), nn.SiLU(), nn.InstanceNorm2d(8), nn.SyncBatchNorm(8)),
                *(nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3, 1, 1, padding_mode="reflect")),
            ),
        }
    )
    model.row[4].register_forward_hook(print)
    gkt.fuse(model, verbose=True)
    lines = map(str.split, capsys.readouterr().out.splitlines())
    told = {name: " ".join(words) for name, _, *words in lines}
    assert (
        told.items()
        >= {
            "plain.norms.1": "fused with leaky_relu",
            "plain.layers.0": "fused with gelu",
            "block.second": "fused with relu",
            "block.third": "fused with a residual and relu",
            "spare.norms.0": "left no known activation is the only reader of its result",
            "typed.first": "left the source of Typed.forward is not available",
            "row.0": "fused with swish",
            "row.2": "fused alone",
            "row.3": "left fuse has no kernel for exactly this class",
            "row.4": "left it has hooks or a patched forward",
            "row.6": "fused with its reflect padding",
        }.items()
    )
