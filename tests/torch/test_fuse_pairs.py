"""Each norm and activation that `fuse` joins where they are called, against stock PyTorch."""

import copy
import functools
import io
import pickle
import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import gradkernels.torch as gkt
from gradkernels.torch import _functional, _rules
from tests.support.checks import assert_accurate, assert_all_accurate, same_bits
from tests.torch.helpers import both_formats, last, step

IMAGE = torch.randn(2, 8, 6, 6, generator=torch.Generator().manual_seed(2))
VIDEO = torch.randn(2, 8, 3, 4, 4, generator=torch.Generator().manual_seed(3))


@pytest.fixture
def calls(no_rules, monkeypatch):
    """The activation of each call that a fused model makes to the library's functions."""
    made = []

    def spy(function, *arguments, **options):
        made.append(options["activation"])
        return function(*arguments, **options)

    for kind in "group", "instance", "batch", "rms", "channel_rms":
        function = getattr(_functional, f"{kind}_norm")
        monkeypatch.setattr(_functional, f"{kind}_norm", functools.partial(spy, function))
    return made


def model_step(model, x):
    """The result, all gradients as one vector, since some cancel to zero, and the buffers."""
    x = x.detach().requires_grad_()
    y, *gradients = step(lambda x, *_: model(x), [x, *model.parameters()])
    statistics = [it.clone() for it in model.buffers() if it.is_floating_point()]
    return y, torch.cat([it.flatten() for it in gradients]), *statistics


def check(model, x):
    """Fuse, and compare a step of training and one of evaluation with PyTorch's in float64."""
    for parameter in model.parameters():
        nn.init.normal_(parameter, mean=parameter.mean().item(), std=0.3)
    stock, exact = copy.deepcopy(model), copy.deepcopy(model).double()
    modules, parameters, text = list(model.modules()), list(model.parameters()), repr(model)
    assert gkt.fuse(gkt.fuse(model)) is model
    assert (list(model.modules()), repr(model)) == (modules, text)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    for training in True, False:
        results = model_step(model.train(training), x)
        assert_all_accurate(results, model_step(exact.train(training), x.double().contiguous()))
        assert results[0].stride() == stock.train(training)(x).stride()
    torch.testing.assert_close(model.state_dict(), stock.state_dict())


class ChannelNorm(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.scale = shape[0] ** 0.5
        self.gamma, self.bias = nn.Parameter(torch.ones(shape)), nn.Parameter(torch.zeros(shape))

    def forward(self, features):
        return functional.normalize(features, dim=1) * self.scale * self.gamma + self.bias


NORMS = {
    "group": lambda: nn.GroupNorm(2, 8),
    "instance": lambda: nn.InstanceNorm2d(8, affine=True, track_running_stats=True),
    "batch": lambda: nn.BatchNorm2d(8),
    "rms": lambda: nn.RMSNorm(6),
    "channel": lambda: ChannelNorm(8, 1, 1),
}
ACTIVATIONS = {
    "relu": lambda: nn.ReLU(inplace=True),
    "leaky_relu": lambda: nn.LeakyReLU(0.2, inplace=True),
    "prelu": lambda: nn.PReLU(8),
    "gelu": nn.GELU,
    "swish": nn.SiLU,
}
every_norm = pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)


@every_norm
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_every_pair(calls, norm, name):
    check(nn.Sequential(norm(), nn.Identity(), ACTIVATIONS[name]()), IMAGE)
    assert calls == [name] * 2


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_alone_is_taken_only_where_enable_does_less(calls, name):
    check(nn.Sequential(NORMS[name](), nn.Tanh()), last(IMAGE))
    assert calls == ([None] * 2 if name in ("instance", "channel") else [])


@pytest.mark.parametrize("seed", range(12))
def test_random_settings(calls, seed):
    draw = random.Random(seed)
    rank, flag = draw.randint(1, 3), lambda: draw.random() < 0.5
    kind = getattr(nn, f"{draw.choice(['Batch', 'Instance'])}Norm{rank}d")
    norm = kind(5, draw.choice([1e-5, 0.1]), draw.choice([0.1, 0.7, None]), flag(), flag())
    model = nn.Sequential(norm, draw.choice([nn.PReLU(), nn.LeakyReLU(-2)]))
    x = torch.randn(draw.randint(2, 3), 5, *[draw.randint(3, 5) for _ in range(rank)]) + 1
    for _ in range(2):
        check(model, last(x) if flag() else x)
    assert calls


@every_norm
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_keeps_pytorchs_types(calls, norm, autocast):
    stock = nn.Sequential(norm(), nn.PReLU()).to(torch.float32 if autocast else torch.bfloat16)
    fused, x = gkt.fuse(copy.deepcopy(stock)), IMAGE.bfloat16()
    with torch.autocast("cpu", enabled=autocast):
        y = fused(x)
        assert (y.dtype, calls) == (stock(x).dtype, ["prelu"])
    assert_accurate(y, stock.double()(x.double()))


@every_norm
def test_a_small_input_stays_with_pytorch_and_a_large_one_does_not(norm, monkeypatch):
    stock = nn.Sequential(norm(), nn.ReLU())
    fused = gkt.fuse(copy.deepcopy(stock))
    assert same_bits(model_step(fused, IMAGE), model_step(stock, IMAGE))
    assert gkt.report().count() == 0
    lowered = dict.fromkeys(_rules.FEWEST_ELEMENTS, (IMAGE.numel(),) * 2)
    monkeypatch.setattr(_rules, "FEWEST_ELEMENTS", lowered)
    fused(IMAGE)
    assert gkt.report().count("norm") == 1


@pytest.mark.parametrize(
    ("norm", "activation", "x"),
    [
        (nn.BatchNorm2d(8), nn.ReLU(), VIDEO),
        (nn.BatchNorm2d(8), nn.ReLU(), IMAGE[:1, :, :1, :1]),
        (nn.BatchNorm2d(4), nn.ReLU(), IMAGE),
        (nn.BatchNorm2d(8), nn.PReLU(3), IMAGE),
        (nn.BatchNorm2d(8), nn.PReLU(), IMAGE.bfloat16()),
        (nn.InstanceNorm2d(8), nn.ReLU(), IMAGE[:, :, :1, :1]),
        (nn.GroupNorm(2, 8).bfloat16(), nn.ReLU(), IMAGE),
        (nn.RMSNorm(5), nn.ReLU(), IMAGE),
    ],
)
def test_a_bad_input_raises_pytorchs_error(calls, norm, activation, x):
    model = nn.Sequential(norm, activation)
    with pytest.raises((ValueError, RuntimeError)) as expected:
        model(x)
    with pytest.raises(expected.type) as raised:
        gkt.fuse(model)(x)
    assert (str(raised.value), calls) == (str(expected.value), [])


@pytest.mark.parametrize("x", [IMAGE[0], IMAGE[:0], IMAGE.double(), IMAGE.to("meta")])
def test_other_inputs_stay_with_the_layers(calls, x):
    model = gkt.fuse(nn.Sequential(nn.InstanceNorm2d(8), nn.ReLU()))
    assert (model(x).shape, calls) == (x.shape, [])


@pytest.mark.parametrize("name", ["leaky_relu", "gelu"])
def test_only_a_rectifier_overtakes_a_dropout_that_drops(calls, name):
    stock = nn.Sequential(nn.BatchNorm2d(8), nn.Dropout2d(0.5, inplace=True), ACTIVATIONS[name]())
    fused, results = gkt.fuse(copy.deepcopy(stock)), []
    for model in fused, stock:
        torch.manual_seed(0)
        results.append(model_step(model, IMAGE))
    assert_all_accurate(*results)
    assert calls == ([] if name == "gelu" else [name])


class Doubled(nn.ReLU):
    def forward(self, x):
        return 2 * super().forward(x)


CHANGES = {
    "hook on the norm": lambda m: m[0].register_forward_hook(lambda *it: it[2] - 1),
    "hook on the activation": lambda m: m[1].register_forward_pre_hook(lambda _, x: x[0] - 1),
    "subclass": lambda m: m.__setitem__(1, Doubled()),
    "own forward": lambda m: setattr(m[1], "forward", torch.tanh),
    "approximation": lambda m: m.__setitem__(1, nn.GELU("tanh")),
    "layer between": lambda m: m.insert(1, nn.Softplus()),
    "activation removed": lambda m: m.pop(1),
    "norm removed": lambda m: m.__setitem__(0, nn.Identity()),
    "parametrisation": lambda m: nn.utils.parametrizations.weight_norm(m[0]),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_after_fusing_is_honoured(calls, change):
    stock = nn.Sequential(nn.BatchNorm2d(8), nn.ReLU())
    fused = gkt.fuse(copy.deepcopy(stock))
    change(stock), change(fused)
    assert same_bits(model_step(fused, IMAGE), model_step(stock, IMAGE))
    assert not calls


def test_a_patched_forward_of_pytorchs_is_honoured(calls, monkeypatch):
    model = gkt.fuse(nn.Sequential(nn.BatchNorm2d(8), nn.ReLU()))
    monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: -x.abs())
    assert (model(IMAGE).max() <= 0, calls) == (True, [])


UNUSUAL = {
    "a weight with more axes": lambda norm: setattr(norm.weight, "data", torch.ones(8, 1, 1)),
    "a shorter weight": lambda norm: setattr(norm.weight, "data", torch.ones(4)),
    "eps as a tensor": lambda norm: setattr(norm, "eps", torch.tensor(0.1)),
    "no running variance": lambda norm: setattr(norm, "running_var", None),
    "parameters without memory": lambda norm: norm.to("meta"),
}


@pytest.mark.parametrize("change", UNUSUAL.values(), ids=UNUSUAL)
@pytest.mark.parametrize("name", ["group", "instance", "batch", "rms"])
def test_unusual_settings_do_what_they_do_in_pytorch(calls, name, change):
    stock, outcomes = nn.Sequential(NORMS[name](), nn.ReLU()), []
    change(stock[0])
    for model in gkt.fuse(copy.deepcopy(stock)), stock:
        try:
            y = model(IMAGE)
            outcomes.append(y.shape if y.is_meta else y)
        except (ValueError, RuntimeError) as error:
            outcomes.append(str(error))
    if isinstance(outcomes[1], str):
        assert outcomes[0] == outcomes[1]
    else:
        torch.testing.assert_close(*outcomes)


def test_statistics_that_move_before_the_backward_pass_do_not_change_the_gradient(calls):
    model = gkt.fuse(nn.Sequential(nn.BatchNorm2d(8), nn.ReLU())).eval()
    x = IMAGE.clone().requires_grad_()
    y = model(x)
    model.train()(IMAGE * 9 + 20)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], (IMAGE > 0) / (1 + 1e-5) ** 0.5)


def test_a_channel_norm_can_be_scripted():
    model = gkt.fuse(nn.Sequential(ChannelNorm(8, 1, 1), nn.SiLU()))
    torch.testing.assert_close(torch.jit.script(model)(IMAGE), model(IMAGE))


def test_an_exported_batch_norm_takes_any_batch():
    model = gkt.fuse(nn.Sequential(nn.BatchNorm2d(8), nn.ReLU()))
    program = torch.export.export(model, (IMAGE,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    x = torch.randn(5, 8, 6, 6)
    torch.testing.assert_close(program.module()(x), model(x))


def test_a_global_hook_sees_every_layer(calls):
    model, seen = gkt.fuse(nn.Sequential(nn.BatchNorm2d(8), nn.ReLU())), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        model(IMAGE)
    assert seen == [*model, model]


def test_a_slice_between_the_layers_is_not_activated(calls):
    model = gkt.fuse(nn.Sequential(nn.BatchNorm2d(8), nn.ReLU()))
    assert model[:1](IMAGE).min() < 0 == model[:2](IMAGE).min()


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
    assert calls == ["relu", "relu"] * 2


def test_a_result_may_change_in_place(calls):
    check(Bottleneck(nn.InstanceNorm2d), IMAGE)
    assert calls == ["relu", "relu", None] * 2


def test_a_method_keeps_its_context(calls):
    check(Elaborate(), IMAGE)
    assert calls == ["leaky_relu", "leaky_relu", "gelu"] * 2


def test_copies_are_fused_and_independent(calls):
    model = gkt.fuse(nn.Sequential(Bottleneck(), ChannelNorm(8, 1, 1), nn.SiLU()))
    torch.save(model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model)), loaded
    results = model_step(model, IMAGE)
    assert all(same_bits(model_step(twin, IMAGE), results) for twin in twins)
    assert calls == ["relu", "relu", "swish"] * 4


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
def test_a_class_whose_identity_matters_stays(calls, kind):
    check(kind(), IMAGE)
    assert not calls


def test_a_class_that_was_patched_is_read_again(calls, monkeypatch):
    gkt.fuse(Bottleneck())
    monkeypatch.setattr(Bottleneck, "forward", negated(Bottleneck.forward))
    check(Bottleneck(), IMAGE)
    assert calls


class OtherAxis(ChannelNorm):
    def forward(self, x):
        return functional.normalize(x, dim=2) * self.scale * self.gamma + self.bias


class Overwriting(ChannelNorm):
    def forward(self, x):
        y = functional.normalize(x, dim=1)
        _ = y.data.clamp_(min=0)
        return y * self.scale * self.gamma + self.bias


def test_what_only_resembles_a_channel_norm_stays(calls):
    rescaled = ChannelNorm(8, 1, 1)
    rescaled.scale = 2.0
    for norm in rescaled, ChannelNorm(6), OtherAxis(8, 1, 1), Overwriting(8, 1, 1):
        check(nn.Sequential(norm, nn.SiLU()), IMAGE)
    assert not calls


def test_monai_blocks(calls):
    from monai.data import MetaTensor
    from monai.networks import blocks
    from monai.networks.nets.resnet import ResNetBlock

    for block, expected in [
        (blocks.UnetBasicBlock(2, 8, 8, 1, 1, "instance"), ["leaky_relu"] * 2),
        (blocks.UnetResBlock(2, 8, 4, 1, 1, "instance"), ["leaky_relu", None, None]),
        (blocks.ResBlock(2, 8, ("group", {"num_groups": 2})), ["relu"] * 2),
        (ResNetBlock(8, 8, 2), ["relu"]),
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
    assert calls == ["swish"] * 4
    calls.clear()
    sizes = {"block_out_channels": [4], "layers_per_block": 0, "norm_num_groups": 2}
    decoder = Decoder(8, **sizes, mid_block_add_attention=False)
    expected = copy.deepcopy(decoder).double()(IMAGE.double())
    assert_accurate(gkt.fuse(decoder)(IMAGE), expected)
    assert calls == ["swish"]  # `conv_norm_out`. The blocks have `GroupNormSwish`.


def test_fuse_can_tell_what_it_did(capsys):
    typed = {}
    exec("def forward(self, x): return self.relu(self.first(x))", typed)
    model = nn.ModuleDict(
        {
            "plain": Elaborate(),
            "block": Bottleneck(),
            "typed": type("Typed", (Bottleneck,), {"forward": typed["forward"]})(),
            "row": nn.Sequential(
                *(nn.GroupNorm(2, 8), nn.SiLU(), nn.InstanceNorm2d(8), nn.LayerNorm(6)),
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
            "block.third": "left no known activation is the only reader of its result",
            "typed.first": "left the source of Typed.forward is not available",
            "row.0": "fused with swish",
            "row.2": "fused alone",
            "row.3": "left fuse has no kernel for exactly this class",
            "row.4": "left it has hooks or a patched forward",
            "row.6": "fused with its reflect padding",
        }.items()
    )
