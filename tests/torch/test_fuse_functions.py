"""`fuse` on methods that call a norm's function, as timm's layers do, against stock PyTorch."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradkernels.torch as gkt
from tests.support.checks import assert_all_accurate
from tests.torch.fusing import IMAGE, check, model_step


class NormAndActivation(nn.BatchNorm2d):
    def __init__(self):
        super().__init__(8)
        self.drop, self.act = nn.Identity(), nn.SiLU(inplace=True)

    def forward(self, x):
        if self.training:
            self.num_batches_tracked.add_(1)
        x = F.batch_norm(
            x,
            self.running_mean if self.track_running_stats else None,
            self.running_var,
            self.weight,
            self.bias,
            self.training,
            eps=self.eps,
        )
        x = self.drop(x)
        return self.act(x)


class Functions(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.groups = nn.Parameter(torch.ones(8)), 2

    def forward(self, x):
        x = F.leaky_relu(F.group_norm(x, self.groups, self.weight), 0.2)
        x = F.layer_norm(x, x.shape[-1:], eps=1e-3)
        x = F.gelu(x)
        return torch.relu(F.instance_norm(x, bias=self.weight))


def test_a_subclass_that_calls_the_function_and_its_own_activation(calls, capsys):
    check(model := nn.Sequential(nn.Conv2d(8, 8, 1), NormAndActivation()), IMAGE)
    assert calls == ["swish"] * 2
    gkt.fuse(model, verbose=True)
    assert capsys.readouterr().out.split()[3:] == [
        "1",
        "NormAndActivation",
        "fused",
        "with",
        "swish",
    ]


def test_functions_with_positions_keywords_and_defaults(calls):
    check(Functions(), IMAGE)
    assert calls == ["leaky_relu", "gelu", "relu"] * 2


def test_such_a_model_compiles_whole(no_rules):
    model = nn.Sequential(NormAndActivation(), Functions())
    expected = model_step(copy.deepcopy(model).double(), IMAGE.double())
    compiled = torch.compile(gkt.fuse(model), backend="aot_eager", fullgraph=True)
    assert_all_accurate(model_step(compiled, IMAGE), expected)
    assert gkt.report().count("norm") == 4


@pytest.mark.parametrize(
    ("name", "value"),
    [("eps", -1.0), ("eps", "small"), ("track_running_stats", False), ("training", None)],
)
def test_odd_arguments_get_pytorchs_own_error(calls, name, value):
    errors = []
    for model in NormAndActivation(), gkt.fuse(NormAndActivation()):
        setattr(model, name, value)
        with pytest.raises((TypeError, ValueError, RuntimeError)) as raised:
            model(IMAGE)
        errors.append((raised.type, str(raised.value)))
    assert (errors[1], calls) == (errors[0], [])


def test_a_patched_function_and_a_hook_see_their_calls(calls, monkeypatch):
    model, seen, original = gkt.fuse(NormAndActivation()), [], torch.batch_norm
    with monkeypatch.context() as patch:
        patch.setattr(torch, "batch_norm", lambda *given: seen.append(1) or original(*given))
        model(IMAGE)
    model.act.register_forward_hook(lambda *_: seen.append(2))
    model(IMAGE)
    assert (seen, calls) == ([1, 2], [])


def test_pytorchs_own_norms_are_not_marked():
    assert "_gradkernels_fused" not in vars(gkt.fuse(nn.BatchNorm2d(8)))
