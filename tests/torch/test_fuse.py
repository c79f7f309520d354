"""Nothing that a program can look at, patch or watch tells a fused model from a stock one."""

import copy
import functools
import inspect
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import gradkernels.torch as gkt
from tests.support.checks import assert_accurate, assert_all_accurate, refuses, same_bits
from tests.torch.fusing import IMAGE, model_step
from tests.torch.helpers import last, run_python
from tests.torch.layers import WanNorm

pytestmark = pytest.mark.usefixtures("no_rules")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.act = nn.GroupNorm(2, 8), nn.SiLU()
        self.conv = nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect")
        self.rest = nn.Sequential(
            nn.BatchNorm2d(8), nn.ReLU(), nn.InstanceNorm2d(8), WanNorm(8, 1, 1)
        )

    def forward(self, x):
        return self.rest(self.conv(self.act(self.norm(x))))


@pytest.fixture
def pair():
    """A stock block, and a fused copy."""
    stock = Block()
    return stock, gkt.fuse(copy.deepcopy(stock))


def test_only_a_module_is_taken():
    with refuses("model"):
        gkt.fuse({})


def test_classes_methods_and_other_instances_stay_as_they_were():
    def looks(model):
        return [(type(it), it.forward, inspect.getsource(it.forward)) for it in model.modules()]

    model, other = Block(), Block()
    before = looks(model)
    assert looks(gkt.fuse(model)) == before
    other(IMAGE)
    assert not gkt.report().rows
    model(IMAGE)
    assert gkt.report().count() == 5


def test_a_shallow_copy_uses_its_own_layers(pair):
    twins = list(map(copy.copy, pair))
    for twin in twins:
        twin._modules = twin._modules | {"act": nn.Tanh()}
    assert_accurate(twins[1](IMAGE), twins[0].double()(IMAGE.double()))


def test_a_pickle_is_fused_in_a_new_process(tmp_path):
    model = gkt.fuse(nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU()))
    (path := tmp_path / "model").write_bytes(pickle.dumps(model))
    code = f"""import pickle, torch
pickle.loads(open({str(path)!r}, "rb").read())(torch.randn(1, 8, 256, 256))
from gradkernels.torch import report
print(report().count("group_norm_swish"))"""
    assert run_python("-c", code) == "1\n"


def test_a_parametrised_convolution_is_fused_and_pickles_once_it_is_plain(pair):
    conv = gkt.fuse(
        nn.utils.parametrize.register_parametrization(pair[0].conv, "weight", nn.Tanh())
    )
    y = conv(IMAGE)
    nn.utils.parametrize.remove_parametrizations(conv, "weight")
    assert same_bits([pickle.loads(pickle.dumps(conv))(IMAGE)], [y])
    assert gkt.report().count("conv2d") == 2


def halved(function):
    @functools.wraps(function)
    def wrapper(*arguments, **options):
        return function(*arguments, **options) / 2 + 0.1

    return wrapper


PATCHED = [
    *((kind, "forward") for kind in (Block, nn.Sequential, nn.Conv2d, nn.GroupNorm, nn.SiLU)),
    *((kind, "forward") for kind in (nn.InstanceNorm2d, nn.modules.batchnorm._BatchNorm, WanNorm)),
    *((functional, name) for name in ("relu", "silu", "pad", "conv2d", "normalize")),
    *(
        (home, f"{kind}_norm")
        for home in (torch, functional)
        for kind in ("group", "batch", "instance")
    ),
    (nn.Conv2d, "_conv_forward"),
    (nn.InstanceNorm2d, "_apply_instance_norm"),
    (nn.Module, "__call__"),
    (torch, "relu"),
]


@pytest.mark.parametrize(("owner", "name"), PATCHED)
def test_a_patch_after_fusing_takes_effect(pair, monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, halved(getattr(owner, name)))
    assert_all_accurate(model_step(pair[1], IMAGE), model_step(pair[0].double(), IMAGE.double()))


class Logged(torch.Tensor):
    log = None

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        if "norm" in function.__name__ or function.__name__ in ("silu", "relu", "pad"):
            cls.log.append(function)
        return super().__torch_function__(function, types, arguments, options)


class LoggingFunctions(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        Logged.log += [function] * ("norm" in function.__name__ or "conv" in function.__name__)
        return function(*arguments, **options or {})


class LoggingOperators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        Logged.log += [operator] * ("norm" in operator.__name__ or "conv" in operator.__name__)
        return operator(*arguments, **options or {})


@pytest.mark.parametrize("mode", [None, LoggingFunctions, LoggingOperators])
def test_subclasses_and_modes_see_each_layer(pair, mode):
    logs = []
    for model in pair:
        Logged.log = []
        logs.append(Logged.log)
        with mode() if mode else torch.device("cpu"):
            model(IMAGE if mode else IMAGE.as_subclass(Logged))
    assert logs[0] == logs[1] != []


def test_a_default_device_is_no_reason_not_to_fuse(pair):
    with torch.device("cpu"):
        pair[1](IMAGE)
    assert gkt.report().count() == 5


@pytest.mark.parametrize("is_function", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_moves_running_statistics_as_often(reentrant, is_function):
    stock = nn.Sequential(nn.BatchNorm2d(8, momentum=0.3), nn.ReLU())
    ours = gkt.fuse(copy.deepcopy(stock))
    statistics = ours[0].running_mean, ours[0].running_var

    def function(x):
        return gkt.batch_norm(x, *statistics, training=True, momentum=0.3, activation="relu")

    for model in stock, function if is_function else ours:
        checkpoint(model, (IMAGE + 3).requires_grad_(), use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close(statistics, (stock[0].running_mean, stock[0].running_var))


@pytest.mark.parametrize("first", [False, True], ids=["comes", "goes"])
def test_a_hook_or_enable_may_change_between_a_checkpoints_runs(pair, first):
    gradients = []
    for model in pair:
        x, whole = IMAGE.clone().requires_grad_(), nn.Sequential(model, nn.RMSNorm(6))
        run = functools.partial(checkpoint, whole, x, use_reentrant=False)
        y = None if first else run()
        with model.norm.register_forward_hook(lambda *_: None), gkt.enable():
            y = run() if first else y
            loss = (y * IMAGE).sum()
            gradients += [] if first else torch.autograd.grad(loss, x)
        gradients += torch.autograd.grad(loss, x) if first else []
    assert_accurate(*gradients)


SAVE_A_COPY = {
    "padding": (lambda: nn.Conv2d(8, 8, 3, padding=1, padding_mode="circular"), lambda h: h),
    "a slice": (lambda: nn.GroupNorm(2, 4), lambda h: h[:, :4]),
    "a channels-last slice": (lambda: nn.GroupNorm(2, 4), lambda h: last(h)[:, :4]),
    "a channels-last instance": (lambda: nn.InstanceNorm2d(8, affine=True), last),
    "a frozen RMS norm": (lambda: nn.RMSNorm(6), torch.detach),
    "a frozen channel norm": (lambda: WanNorm(8, 1, 1), torch.detach),
    "a frozen norm": (lambda: nn.BatchNorm2d(8, affine=False), torch.detach),
    "bfloat16": (lambda: nn.RMSNorm(6).bfloat16(), torch.Tensor.bfloat16),
}


@pytest.mark.parametrize("name", SAVE_A_COPY)
def test_what_pytorch_does_not_save_may_change_before_the_backward_pass(name):
    build, view = SAVE_A_COPY[name]
    stock, gradients = nn.Sequential(build(), nn.GELU() if name == "bfloat16" else nn.PReLU()), []
    for model in gkt.fuse(copy.deepcopy(stock)), stock:
        h = view((x := IMAGE.clone().requires_grad_()).clone())
        loss = model(h).float().square().sum()
        for tensor in h, *(it for key, it in model.named_parameters() if "bias" in key):
            tensor.detach().add_(1)
        gradients.append(
            torch.autograd.grad(loss, [x] * h.requires_grad + list(model.parameters()))
        )
    assert gkt.report().count() >= 2
    for found, wanted in zip(*gradients, strict=True):  # PyTorch rounds bfloat16 at each step.
        assert (found - wanted).norm() <= (2e-2 if name == "bfloat16" else 1e-5) * wanted.norm()


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_the_fusion_of_a_module_that_is_registered_twice(pair, strict):
    stock, fused = pair
    fused.again = fused.act
    program = torch.export.export(fused.eval(), (IMAGE,), strict=strict)
    assert sum(str(node.target).startswith("gradkernels.") for node in program.graph.nodes) == 4
    assert_accurate(program.module()(IMAGE), stock.eval().double()(IMAGE.double()))


def test_a_sequential_may_be_sliced_walked_and_changed():
    stock = nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 1))
    results = []
    for model, x in (gkt.fuse(copy.deepcopy(stock)), IMAGE), (stock.double(), IMAGE.double()):
        results.append([model(x), model[1:](model[0](x) + 1), model[1](x)])
        model[1] = nn.Hardswish()
        results[-1].append(model(x))
    assert_all_accurate(*results)
    assert gkt.report().count("group_norm_swish") == 1
