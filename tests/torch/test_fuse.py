"""Where `fuse` puts `GroupNormSwish`, and what it leaves alone."""

import copy
import pickle

import pytest
import torch
from torch import nn

import gradkernels.torch as gkt
from tests.support.checks import assert_all_accurate, refuses, same_bits
from tests.torch.helpers import step


def fused_count(model):
    return sum(isinstance(module, gkt.GroupNormSwish) for module in model.modules())


def model_step(model, inputs):
    def apply(*_):
        y = model(*inputs)
        return y[0] if isinstance(y, tuple) else y

    return step(apply, list(model.parameters()))


def check(model, inputs, fused):
    """Fusing replaces `fused` norms and changes nothing else that can be seen from outside."""
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    expected = model_step(copy.deepcopy(model).double(), [x.double() for x in inputs])
    parameters, keys = list(model.parameters()), list(model.state_dict())
    assert gkt.fuse(model) is model
    assert fused_count(model) == fused_count(gkt.fuse(model)) == fused
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert list(model.state_dict()) == keys
    results = model_step(model, inputs)
    assert_all_accurate(results, expected)
    return results


def check_copies(model, inputs, fused):
    results = check(model, inputs, fused)
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert same_bits(model_step(twin, inputs), results)


IMAGE = torch.randn(2, 8, 6, 6, generator=torch.Generator().manual_seed(2))
VIDEO = torch.randn(2, 8, 3, 4, 4, generator=torch.Generator().manual_seed(3))
EMBEDDING = torch.randn(2, 5, generator=torch.Generator().manual_seed(4))


def test_neighbours_in_a_sequential():
    inner = nn.Sequential(nn.GroupNorm(4, 8, 1e-2, affine=False), nn.SiLU(inplace=True))
    model = nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 1), inner).eval()
    check_copies(model, [IMAGE], fused=2)
    assert not any(module.training for module in model.modules())


def test_a_shared_norm_or_activation_keeps_its_other_uses():
    norm, silu = nn.GroupNorm(2, 8), nn.SiLU()
    model = nn.Sequential(silu, norm, silu, silu, norm, nn.Tanh(), silu)
    check_copies(model, [IMAGE], fused=1)
    assert model[4] is norm


def test_a_fused_model_runs_in_float64():
    model = nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU()).double()
    expected = model_step(model, [IMAGE.double()])
    assert same_bits(model_step(gkt.fuse(model), [IMAGE.double()]), expected)


class Residual(nn.Sequential):
    def forward(self, x):
        z = self[0](x)
        return z + self[1](z)


class ScaledNorm(nn.GroupNorm):
    def forward(self, x):
        return 2 * super().forward(x)


def watched(module):
    module.register_forward_hook(lambda module, inputs, output: output + 1)
    return module


def with_plain_weight(norm):
    """As sharding and pruning leave it."""
    del norm.weight
    norm.weight = torch.ones(norm.num_channels)
    return norm


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Sequential(with_plain_weight(nn.GroupNorm(2, 8)), nn.SiLU()),
        lambda: nn.Sequential(nn.GroupNorm(2, 8), nn.ReLU()),
        lambda: nn.Sequential(nn.SiLU(), nn.GroupNorm(2, 8)),
        lambda: nn.Sequential(nn.GroupNorm(2, 8), nn.Tanh(), nn.SiLU()),
        lambda: Residual(nn.GroupNorm(2, 8), nn.SiLU()),
        lambda: nn.Sequential(ScaledNorm(2, 8), nn.SiLU()),
        lambda: nn.Sequential(watched(nn.GroupNorm(2, 8)), nn.SiLU()),
        lambda: nn.Sequential(nn.GroupNorm(2, 8), watched(nn.SiLU())),
        lambda: nn.Sequential(nn.utils.parametrizations.weight_norm(nn.GroupNorm(2, 8)), nn.SiLU()),
        lambda: nn.ModuleList([nn.GroupNorm(2, 8), nn.SiLU()]),
    ],
)
def test_what_is_not_provably_right_is_left_alone(build):
    model = build()
    modules = list(model.modules())
    assert list(gkt.fuse(model).modules()) == modules


def test_only_a_module_is_taken():
    with refuses("model"):
        gkt.fuse({})


def test_diffusers_blocks():
    from diffusers.models import resnet
    from diffusers.models.autoencoders import autoencoder_kl_cogvideox as cog
    from diffusers.models.autoencoders import autoencoder_kl_hunyuan_video as hunyuan

    sizes = {"in_channels": 8, "temb_channels": 5, "groups": 2}
    check_copies(resnet.ResnetBlock2D(**sizes, down=True), [IMAGE, EMBEDDING], fused=2)
    scale_shift = resnet.ResnetBlock2D(**sizes, time_embedding_norm="scale_shift")
    check(scale_shift, [IMAGE, EMBEDDING], fused=0)
    check(resnet.ResnetBlock2D(**sizes, non_linearity="mish"), [IMAGE, EMBEDDING], fused=0)
    frames = [torch.randn(2, 64, 3, 2, 2), torch.randn(2, 3, 5)]
    check(resnet.TemporalResnetBlock(64, temb_channels=5), frames, fused=2)
    check(cog.CogVideoXResnetBlock3D(**sizes), [VIDEO, EMBEDDING], fused=2)
    conditioned = cog.CogVideoXResnetBlock3D(**sizes, spatial_norm_dim=8)
    check(conditioned, [VIDEO, EMBEDDING, VIDEO], fused=0)
    check(hunyuan.HunyuanVideoResnetBlockCausal3D(8, groups=2), [VIDEO], fused=2)


def test_monai_blocks():
    from monai.networks.blocks import Convolution
    from monai.networks.blocks.segresnet_block import ResBlock
    from monai.networks.nets.autoencoderkl import AEKLResBlock
    from monai.networks.nets.diffusion_model_unet import DiffusionUNetResnetBlock

    norm, swish = ("group", {"num_groups": 2}), ("swish", {"alpha": 1.5})
    block = DiffusionUNetResnetBlock(3, 8, 5, 4, up=True, norm_num_groups=2)
    check_copies(block, [VIDEO, EMBEDDING], fused=2)
    check_copies(AEKLResBlock(2, 8, 2, 1e-6, 4), [IMAGE], fused=2)
    check(ResBlock(1, 8, norm, act=swish), [IMAGE[..., 0]], fused=2)
    check(ResBlock(2, 8, norm), [IMAGE], fused=0)
    check(Convolution(2, 8, 8, norm=norm, act=swish), [IMAGE], fused=1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2, self.nonlinearity = (
            nn.GroupNorm(2, 8),
            nn.GroupNorm(4, 8),
            nn.SiLU(),
        )


class Fusable(Block):
    def forward(self, x, temb):
        if temb is None:
            h = self.norm1(x)
        else:
            x = x + self.nonlinearity(temb).sum()
            h = self.norm1(x)
        h = self.nonlinearity(h)
        return h + self.nonlinearity(self.norm2(x))


class Modulated(Block):
    def forward(self, x, temb):
        h = self.norm1(x)
        h = h * temb.sum()
        h = self.nonlinearity(h)
        return h + self.nonlinearity(self.norm2(x))


class Reused(Block):
    def forward(self, x, temb):
        z = self.norm1(x)
        h = self.nonlinearity(z)
        return h + z + self.nonlinearity(self.norm2(x))


class Optional(Block):
    def forward(self, h, temb):
        if temb is not None:
            h = self.norm1(h)
        h = self.nonlinearity(h)
        return self.nonlinearity(self.norm2(h))


class ActivatedTwice(Block):
    def forward(self, x, temb):
        h = self.norm1(x)
        h = self.nonlinearity(h)
        return self.nonlinearity(h + x) + self.nonlinearity(self.norm2(x))


@pytest.mark.parametrize("kind", [Fusable, Modulated, Reused, Optional, ActivatedTwice])
def test_a_blocks_forward_is_read_and_not_trusted(kind):
    namesake = type("ResnetBlock2D", (kind,), {"__module__": "diffusers.models"})
    check(namesake(), [IMAGE, EMBEDDING], fused=2 if kind is Fusable else 0)


def test_a_fused_model_can_be_traced_symbolically():
    model, x = gkt.fuse(nn.Sequential(nn.GroupNorm(2, 4), nn.SiLU())), torch.randn(2, 4, 5)
    assert torch.equal(torch.fx.symbolic_trace(model)(x), model(x))
