"""Fusing a model, and comparing it with stock PyTorch."""

import copy

import torch
from torch import nn

import gradkernels.torch as gkt
from tests.support.checks import assert_all_accurate
from tests.torch.helpers import step

IMAGE = torch.randn(2, 8, 6, 6, generator=torch.Generator().manual_seed(2))
VIDEO = torch.randn(2, 8, 3, 4, 4, generator=torch.Generator().manual_seed(3))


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
