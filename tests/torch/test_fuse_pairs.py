"""Each norm and activation that `fuse` joins where they are called, against stock PyTorch."""

import copy
import random

import pytest
import torch
from torch import nn

import gradkernels.torch as gkt
from gradkernels.torch._devices import cpu as rules
from tests.support.checks import assert_accurate, assert_all_accurate, same_bits
from tests.torch.fusing import IMAGE, VIDEO, check, model_step
from tests.torch.helpers import last
from tests.torch.layers import ConvNeXtNorm, WanNorm

NORMS = {
    "group": lambda: nn.GroupNorm(2, 8),
    "instance": lambda: nn.InstanceNorm2d(8, affine=True, track_running_stats=True),
    "batch": lambda: nn.BatchNorm2d(8),
    "rms": lambda: nn.RMSNorm(6),
    "layer": lambda: nn.LayerNorm(6),
    "channel layer": lambda: ConvNeXtNorm(8),
    "channel": lambda: WanNorm(8, 1, 1),
}
DIRECT = "group", "instance", "batch"
ACTIVATIONS = {
    "relu": lambda: nn.ReLU(inplace=True),
    "leaky_relu": lambda: nn.LeakyReLU(0.2, inplace=True),
    "prelu": lambda: nn.PReLU(8),
    "gelu": nn.GELU,
    "swish": nn.SiLU,
    "relu6": lambda: nn.Hardtanh(0, 6),
    "hardswish": nn.Hardswish,
    "sigmoid": nn.Sigmoid,
    "gelu_tanh": lambda: nn.GELU("tanh"),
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
    assert calls == ([None] * 2 if name in ("instance", "channel", "channel layer") else [])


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
def test_a_small_input_stays_with_pytorch_unless_the_call_is_direct(norm, monkeypatch):
    stock = nn.Sequential(norm(), nn.PReLU())
    fused = gkt.fuse(copy.deepcopy(stock))
    assert same_bits(model_step(fused, IMAGE), model_step(stock, IMAGE))
    assert gkt.report().count() == 0
    lowered = dict.fromkeys(rules.FEWEST_ELEMENTS, (IMAGE.numel(),) * 2)
    monkeypatch.setattr(rules, "FEWEST_ELEMENTS", lowered)
    fused(IMAGE)
    assert gkt.report().count("norm") == 1
    monkeypatch.undo()
    gkt.fuse(nn.Sequential(norm(), nn.ReLU())).eval()(IMAGE)
    assert gkt.report().count("norm") == 1 + (norm in [NORMS[it] for it in DIRECT])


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
        (nn.LayerNorm(5), nn.ReLU(), IMAGE),
        (ConvNeXtNorm(5), nn.ReLU(), IMAGE),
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
    "other bounds": lambda m: m.__setitem__(1, nn.Hardtanh(0, 5)),
    "layer between": lambda m: m.insert(1, nn.Softplus()),
    "activation replaced": lambda m: m.__setitem__(1, nn.Tanh()),
    "the norm's own forward": lambda m: setattr(m[0], "forward", m[0].forward),
    "the norm's own check": lambda m: setattr(m[0], "_check_input_dim", id),
    "norm removed": lambda m: m.__setitem__(0, nn.Identity()),
    "parametrisation": lambda m: nn.utils.parametrizations.weight_norm(m[0]),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_after_fusing_is_honoured(calls, change):
    stock = nn.Sequential(nn.BatchNorm2d(8), nn.ReLU())
    fused = gkt.fuse(copy.deepcopy(stock))
    model_step(copy.deepcopy(fused), IMAGE), calls.clear()  # Its verdict is now remembered.
    change(stock), change(fused)
    assert same_bits(model_step(fused, IMAGE), model_step(stock, IMAGE))
    assert not calls


def test_a_patched_forward_of_pytorchs_is_honoured(calls, monkeypatch):
    model = gkt.fuse(nn.Sequential(nn.BatchNorm2d(8), nn.ReLU()))
    model(IMAGE), calls.clear()
    with monkeypatch.context() as patch:
        patch.setattr(nn.ReLU, "forward", lambda self, x: -x.abs())
        assert (model(IMAGE).max() <= 0, calls) == (True, [])
    with nn.modules.module.register_module_forward_hook(lambda *it: -it[2].abs()):
        assert (model(IMAGE).max() <= 0, calls) == (True, [])


def test_settings_may_change_between_calls():
    stock = nn.Sequential(nn.BatchNorm2d(8), nn.Dropout(0.0), nn.LeakyReLU())
    fused = gkt.fuse(copy.deepcopy(stock))
    for place, name, value in [
        (2, "negative_slope", 0.5),
        (0, "eps", 1.0),
        (0, "momentum", 0.5),
        (0, "momentum", None),
        (0, "training", False),
        (0, "bias", None),
        (1, "p", 1.0),
    ]:
        for _ in range(2):
            sides = [model_step(model, IMAGE) for model in (fused, stock)]
            torch.testing.assert_close(*sides, rtol=1e-4, atol=1e-4)
        for model in fused, stock:
            setattr(model[place], name, value)


UNUSUAL = {
    "a weight with more axes": lambda norm: setattr(norm.weight, "data", torch.ones(8, 1, 1)),
    "a shorter weight": lambda norm: setattr(norm.weight, "data", torch.ones(4)),
    "eps as a tensor": lambda norm: setattr(norm, "eps", torch.tensor(0.1)),
    "no running variance": lambda norm: setattr(norm, "running_var", None),
    "parameters without memory": lambda norm: norm.to("meta"),
}


@pytest.mark.parametrize("change", UNUSUAL.values(), ids=UNUSUAL)
@pytest.mark.parametrize("name", ["group", "instance", "batch", "rms", "layer"])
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
    model = gkt.fuse(nn.Sequential(WanNorm(8, 1, 1), nn.SiLU()))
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
