"""Programs that look closely at their layers give the same with the kernels as without.

Each takes `on`, which switches the kernels on for a model or a function, and returns what it saw.
"""

import importlib
import io
import pickle

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional

import gradkernels.torch as gkt
from tests.torch.helpers import last

pytestmark = [pytest.mark.usefixtures("no_rules"), pytest.mark.filterwarnings("ignore")]

SWITCHES = {
    "enable": lambda model: (gkt.enable(), model)[1],
    "fuse": gkt.fuse,
    "compile": lambda model: torch.compile(model, backend="gradkernels"),
}
PROGRAMS = []


def under(*ways):
    return lambda program: PROGRAMS.extend(
        pytest.param(program, it, id=f"{program.__name__}-{it}") for it in ways
    )


def image(**options):
    return torch.randn(2, 16, 8, 8, **options)


def pair():
    return nn.Sequential(nn.GroupNorm(2, 16), nn.SiLU())


def padded(mode="reflect"):
    return nn.Conv2d(16, 16, 3, padding=1, padding_mode=mode)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList([nn.GroupNorm(2, 16), nn.GroupNorm(8, 16)])
        self.acts, self.index, self._fused = nn.ModuleList([nn.SiLU(), nn.ReLU()]), 0, False
        self.register_buffer("positions", image())

    def advance(self, x):
        self.index = 1 - self.index
        return x


class Nested(Block):
    def forward(self, x):
        return x if self._fused else self.acts[self.index](self.norms[self.index](self.advance(x)))


class InSteps(Block):
    def forward(self, x):
        h = self.norms[self.index](self.advance(x))
        return self.acts[self.index](h)


class OfBuffer(Block):
    def forward(self, x):
        return x + self.acts[0](self.norms[0](self.positions))


class LayerDrop(nn.Sequential):
    def __iter__(self):
        return (it for it in super().__iter__() if torch.rand(()) > 0.1)


@under("fuse")
def layers_are_looked_up_in_the_sources_order(on):
    return [
        on(it)(image()) for it in (Nested(), InSteps(), LayerDrop(*pair(), nn.Dropout(), nn.Tanh()))
    ]


@under("fuse")
def a_padded_convolution_of_monais_tensor(on):
    from monai.data import MetaTensor

    y = on(padded())(MetaTensor(image()))
    return type(y) is MetaTensor, y.as_tensor()


@under("fuse")
def a_convolution_after_surgery(on):
    strided, short = on(padded()), on(padded("circular"))
    strided.stride, short._reversed_padding_repeated_twice = 2, (1, 1)
    return strided(image()), short(image()[0])


@under("fuse")
def symbolic_traces(on):
    graphs = [
        torch.fx.symbolic_trace(on(it))
        for it in (OfBuffer(), nn.Sequential(nn.BatchNorm2d(16), nn.PReLU()))
    ]
    return [len(it.graph.nodes) for it in graphs], [len(it) for it in graphs[1].state_dict()]


@under("fuse")
def patches(on):
    model, norm = on(pair()), on(nn.InstanceNorm2d(16))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nn.SiLU, "__call__", lambda self, x: x.tanh())
        norm._apply_instance_norm = lambda x: x + 1
        return model(image()), norm(image()), nn.Sequential.forward([torch.sin], image())


@under("fuse")
def loading_with_only_the_models_classes_allowed(on):
    torch.save(on(pair()), file := io.BytesIO())
    with torch.serialization.safe_globals([nn.Sequential, nn.GroupNorm, nn.SiLU]):
        return torch.load(io.BytesIO(file.getvalue()))(image())


@under("fuse", "enable")
def a_gradient_that_has_a_tangent(on):
    x = image(requires_grad=True)
    y = on(nn.Sequential(nn.BatchNorm2d(16), nn.ReLU(), padded(), nn.RMSNorm(8)))(x)
    with forward_ad.dual_level():
        (dx,) = torch.autograd.grad(y, x, forward_ad.make_dual(image(), image()))
        return tuple(forward_ad.unpack_dual(dx))


@under("fuse")
def compiled_autograd(on):
    layers = *pair(), nn.InstanceNorm2d(16, affine=True), nn.PReLU(), nn.RMSNorm(8), nn.GELU()
    x = image(requires_grad=True)
    loss = on(nn.Sequential(*layers))(x).sin().sum()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="aot_eager")()
    return x.grad


@under("fuse")
def an_exported_graph_in_another_layout(on):
    model = on(nn.Sequential(nn.RMSNorm(8), nn.GELU()))
    return torch.export.export(model, (image(),)).module()(last(image()))


@under(*SWITCHES)
def a_result_is_no_view(on):
    with torch.no_grad():
        results = [on(nn.Sequential(nn.RMSNorm(8), *it))(last(image())) for it in ([], [nn.SiLU()])]
    return [it.add_(torch.zeros(8, requires_grad=True)) for it in results]


@under(*SWITCHES)
def a_constant_channel_without_eps(on):
    return on(nn.InstanceNorm2d(16, eps=0.0))(torch.ones(2, 16, 8, 8))


@under("compile")
def a_copy_starts_its_storage(on):
    strided = on(lambda x: x.clone().as_strided((3,), (1,), 1) * 2)
    paired = on(lambda x: torch.view_as_complex(x.clone().view(-1, 2)).abs())
    return strided(torch.arange(8.0).view(2, 4)[1]), paired(torch.arange(5.0)[1:])


@under("compile")
def a_half_precision_norm_is_widened(on):
    norm = nn.BatchNorm2d(16, eps=3.0).bfloat16().eval()
    return on(lambda x: norm(x).float())(image().bfloat16())


@under("compile")
def flexible_attention(on):
    from torch.nn.attention.flex_attention import flex_attention

    slopes = torch.randn(16)

    def biased(score, batch, head, row, column):
        return score + slopes[head] * (row - column)

    return on(lambda q: flex_attention(q, q, q, score_mod=biased))(image())


@under("compile")
def vectors_change_before_the_backward_pass(on):
    weight, shift, factor = (
        torch.randn(16),
        torch.randn(16, 1, 1),
        torch.randn(16, 1, 1, requires_grad=True),
    )
    y = on(lambda x: functional.silu((functional.group_norm(x, 2, weight) + shift) * factor))(
        image()
    )
    weight.add_(1), shift.add_(1)
    return torch.autograd.grad(y.sum(), factor)


@under("compile")
def a_hook_on_a_cast(on):
    def normalised(x):
        wide = x.float()
        y = wide * torch.rsqrt(wide.pow(2).mean(1, keepdim=True) + 1e-5)
        wide.register_hook(torch.zeros_like)
        return y

    x = image().bfloat16().requires_grad_()
    return torch.autograd.grad(on(normalised)(x).sin().sum(), x)


@under("compile")
def maxout_pools_over_channels(on):
    first, second, x = nn.Conv2d(16, 16, 1), nn.Conv2d(8, 8, 1), image(requires_grad=True)
    return torch.autograd.grad(
        on(lambda x: second(functional.max_pool3d(first(x), (2, 1, 1))))(x).sum(), x
    )


@under("compile")
def one_value_for_each_statistic(on):
    return on(lambda x: torch.batch_norm(x, *[None] * 4, True, 0.1, 1e-5, False))(
        torch.randn(1, 16)
    )


@pytest.mark.parametrize(("program", "way"), PROGRAMS)
def test_a_program_sees_no_difference(program, way):
    torch.compiler.reset()
    torch.manual_seed(0)
    expected = program(lambda model: model)
    torch.manual_seed(0)
    torch.testing.assert_close(program(SWITCHES[way]), expected, rtol=1e-4, atol=1e-4)


def test_a_fused_module_is_pickled_after_its_source_was_reloaded(tmp_path, monkeypatch):
    (tmp_path / "reloaded.py").write_text(
        "from torch import nn\nclass Model(nn.Sequential): pass\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("reloaded")
    model, x = gkt.fuse(module.Model(*pair())), image()
    model.__class__ = importlib.reload(module).Model
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), model(x))
