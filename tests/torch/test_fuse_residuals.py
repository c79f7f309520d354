"""A norm, a residual and an activation as one kernel, by `fuse` and in the back end."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import gradkernels.torch as gkt
from tests.support.checks import assert_all_accurate
from tests.torch.compiled import check_model, compiled
from tests.torch.fusing import IMAGE, check, model_step
from tests.torch.helpers import last


class Block(nn.Module):
    """ResNet's, as torchvision and timm write it."""

    def __init__(self, norm=nn.BatchNorm2d, act=None, projects=True):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, 1, bias=False), norm(8)
        self.se, self.act = None, act or nn.ReLU(inplace=True)
        self.down = nn.Sequential(nn.Conv2d(8, 8, 1, bias=False), norm(8)) if projects else None

    def forward(self, x):
        out = self.conv(x)
        out = self.norm(out)
        if self.se is not None:
            out = self.se(out)
        if self.down is not None:
            x = self.down(x)
        out += x
        return self.act(out)


class Short(Block):
    def forward(self, x):
        x = F.relu(self.norm(self.conv(x)) + self.down(x))
        return x + self.norm(x)


def groups(channels):
    return nn.GroupNorm(2, channels)


def fused_sums(calls):
    return [it.removeprefix("residual and ") for it in calls if it and "residual" in it]


@pytest.mark.parametrize(
    ("norm", "act", "x", "name"),
    [
        (nn.BatchNorm2d, nn.ReLU(True), IMAGE, "relu"),
        (nn.BatchNorm2d, nn.ReLU(), last(IMAGE), "relu"),
        (nn.BatchNorm2d, nn.PReLU(), IMAGE, "None"),
        (nn.InstanceNorm2d, nn.LeakyReLU(-0.5), IMAGE, "leaky_relu"),
        (groups, nn.SiLU(True), last(IMAGE), "swish"),
    ],
)
def test_a_block(calls, norm, act, x, name):
    check(Block(norm, act), x)
    assert fused_sums(calls) == [name] * 2


def test_sums_within_expressions(calls, capsys):
    check(Short(), IMAGE)
    assert fused_sums(calls) == ["relu", "None"] * 2
    gkt.fuse(Block(), verbose=True)
    assert "with a residual and relu" in capsys.readouterr().out


def test_repeated_steps_move_the_statistics_alike():
    exact = copy.deepcopy(model := Block()).double()
    gkt.fuse(model)
    for _ in range(4):
        assert_all_accurate(model_step(model, IMAGE), model_step(exact, IMAGE.double()))
    assert (gkt.report().count("norm"), gkt.report().count("norm_grad")) == (8, 8)
    assert model.norm.num_batches_tracked == 4


def changing_its_input(model):
    model.conv = nn.Identity()
    model.down.insert(0, nn.ReLU(inplace=True))


def sharing_statistics(model):
    model.down[1].running_mean = model.norm.running_mean


def looking_at_the_statistics(model):
    model.down[0].register_forward_hook(lambda _, x, y: y * model.norm.running_var[:, None, None])


CHANGES = {
    "a hook on the norm": lambda it: it.norm.register_forward_hook(lambda _, x, y: y * 2),
    "a layer before the sum": lambda it: setattr(it, "se", nn.Tanh()),
    "a residual that is broadcast": lambda it: it.down.append(nn.AvgPool2d(6)),
    "a shortcut that works in place": changing_its_input,
    "shared statistics": sharing_statistics,
    "a hook on the shortcut": looking_at_the_statistics,
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_norm_does_not_wait_where_that_could_be_noticed(calls, name):
    exact = copy.deepcopy(model := Block()).double()
    sides = []
    for side, x in (gkt.fuse(model), IMAGE), (exact, IMAGE.double()):
        CHANGES[name](side)
        with torch.no_grad():
            sides.append([side(x.clone()), side.norm.running_mean])
    assert_all_accurate(*sides)
    assert not fused_sums(calls)


def test_a_shortcut_that_raises_leaves_the_statistics_moved():
    model = gkt.fuse(Block())
    model.down[0] = nn.Conv2d(3, 8, 1)
    with pytest.raises(RuntimeError, match="channels"):
        model(IMAGE)
    assert model.norm.num_batches_tracked == 1


class Adding(Block):
    def forward(self, x, residual):
        return self.act(self.norm(x) + residual)


def test_what_pytorch_does_not_save_may_change_before_the_backward_pass(calls):
    exact = copy.deepcopy(model := Adding(act=nn.LeakyReLU())).double()
    sides = []
    for side, x in (gkt.fuse(model), IMAGE), (exact, IMAGE.double()):
        residual, x = x.cos(), x.clone().requires_grad_()
        y = side(x, residual).mul_(x.detach())
        with torch.no_grad():
            residual.zero_(), side.norm.bias.add_(5)
        sides.append(torch.autograd.grad(y.sum(), x))
    assert_all_accurate(*sides)
    assert fused_sums(calls) == ["leaky_relu"]


@pytest.mark.parametrize("act", [nn.ReLU(), nn.GELU(), nn.Identity()], ids=str)
def test_second_derivatives_batched_gradients_and_a_mode(calls, act):
    exact = copy.deepcopy(model := Block(act=act)).double()
    sides = []
    for side, x in (gkt.fuse(model), IMAGE), (exact, IMAGE.double()):
        y = side(x := x.clone().requires_grad_())
        many = torch.stack([x.detach(), x.detach().cos()])
        found = torch.autograd.grad(y, x, many, retain_graph=True, is_grads_batched=True)
        with FlopCounterMode(display=False):
            found += torch.autograd.grad(y, x, many[1], retain_graph=True)
        (dx,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        second = torch.autograd.grad(dx.square().sum(), [x, *side.parameters()])
        sides.append([*found, dx, torch.cat([it.flatten() for it in second])])
    for ours, expected in zip(*sides, strict=True):
        assert (ours - expected).norm() < 1e-5 * expected.norm()
    assert len(fused_sums(calls)) == 1


@pytest.mark.parametrize(
    "make",
    [Block, lambda: gkt.fuse(Block(projects=False)), lambda: Block(groups, nn.SiLU())],
    ids=["projected", "fused before", "swish"],
)
def test_the_back_end(graphs, make):
    check_model(make(), IMAGE, trains=True, fullgraph=True)
    forward, backward = graphs
    assert (forward.count("_residual_norm"), backward.count("_residual_norm_grad")) == (1, 1)
    assert not {"clone", "copy_", "mul", "add_", "add"} & set(forward)
    assert not {"relu", "silu", "threshold_backward", "silu_backward"} & {*forward, *backward}


class Reusing(Block):
    def forward(self, x):
        shortcut = self.conv(x)
        out = self.act(self.norm(x) + shortcut)
        shortcut += out
        return shortcut


@pytest.mark.parametrize("act", [nn.ReLU(), nn.SiLU(), nn.Identity()], ids=str)
def test_a_graph_may_change_a_residual_after_the_sum(graphs, act):
    check_model(Reusing(act=act, projects=False), IMAGE, trains=True, fullgraph=True)
    assert "_residual_norm" in graphs[0]
    assert "clone" not in graphs[0]


@pytest.mark.parametrize("make", [Block, Short], ids=["each norm once", "one norm twice"])
def test_replays_of_a_graph_move_the_statistics(graphs, make):
    exact = copy.deepcopy(model := make()).double()
    ours = compiled(model)
    for x in [IMAGE] * 4 + [IMAGE[..., 1:]] * 4:  # The second size makes the variance's share vary.
        assert_all_accurate(model_step(ours, x), model_step(exact, x.double()))
    assert model.norm.num_batches_tracked == exact.norm.num_batches_tracked
