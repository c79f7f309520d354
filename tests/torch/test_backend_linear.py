"""The back end's linear layers, and batch norms that are written out."""

import pytest
import torch
from torch.nn import functional as F

import gradkernels.torch as gkt
from gradkernels._cpu import target
from tests.support.checks import assert_accurate
from tests.torch.compiled import check, compiled, leaves

ROWS, WEIGHT = (2, 9, 20), (20, 20)

both_jobs = pytest.mark.parametrize("trains", [False, True], ids=["infer", "train"])

FOLDED = {
    "a bias": F.linear,
    "no bias": lambda x, w, b: F.linear(x, w) + F.linear(x, w.t(), b),
    "an activation": lambda x, w, b: F.linear(x, w, b).relu(),
    "a later residual": lambda x, w, b: torch.relu(F.linear(x, w, b) + x.sin()),
    "a matrix": lambda x, w, b: F.linear(x.flatten(0, 1), w, b).sigmoid(),
    "a left matrix by columns": lambda x, w, b: torch.addmm(b, w.t(), w).relu() + x[0, :1].sin()[0],
}


@both_jobs
@pytest.mark.parametrize("name", FOLDED)
def test_a_linear_layer_and_its_readers_are_one_kernel(graphs, name, trains):
    check(FOLDED[name], *leaves(ROWS, WEIGHT, WEIGHT[:1]), trains=trains)
    assert not {"mm", "addmm"} & {name for graph in graphs for name in graph}
    assert not {"relu", "sigmoid"} & {name.rstrip("_") for name in graphs[0]}
    assert gkt.report().count("linear") >= 4


def changed_meanwhile(x, w, b):
    y = F.linear(x, w, b)
    x.mul_(2)
    return y + x.sin()


TRAPS = {
    "read twice": lambda x, w, b: (y := F.linear(x, w, b)).relu() + y,
    "a view is read twice": lambda x, w, b: ((y := F.linear(x, w, b)).relu(), y),
    "added to itself": lambda x, w, b: (y := F.linear(x, w, b)) + y,
    "a broadcast addend": lambda x, w, b: F.linear(x, w, b) + x[:1],
    "an addend in another layout": lambda x, w, b: x.mT.contiguous().mT + F.linear(x, w, b),
    "an addend with a factor": lambda x, w, b: torch.add(F.linear(x, w, b), x, alpha=2),
    "a residual after the activation": lambda x, w, b: F.linear(x, w, b).relu() + x,
    "factors of its own": lambda x, w, b: torch.addmm(b, x[0], w, beta=2, alpha=3),
    "a bias for each element": lambda x, w, b: torch.addmm(x[1] + b, x[0], w),
    "matrices with gaps": lambda x, w, b: F.linear(x[0, ::2, 1:], w[::2, 1:], b[::2]),
    "a gradient with no strides": lambda x, w, b: F.linear(x, w, b).sum()[None],
    "changed in place afterwards": lambda x, w, b: F.linear(x[0], w, b).mul_(2),
}


@pytest.mark.parametrize("name", TRAPS)
def test_what_only_resembles_that_keeps_its_meaning(graphs, name):
    check(TRAPS[name], *leaves(ROWS, WEIGHT, WEIGHT[:1]), trains=True)


def test_an_input_that_changes_before_the_residual_is_added(graphs):
    check(changed_meanwhile, *leaves(ROWS, WEIGHT, WEIGHT[:1]))


@both_jobs
@pytest.mark.parametrize("name", ["a later residual", "an activation", "a matrix"])
def test_a_folded_result_is_no_view(graphs, name, trains):
    with torch.set_grad_enabled(trains):
        assert compiled(FOLDED[name])(*leaves(ROWS, WEIGHT, WEIGHT[:1]))._base is None


def test_the_caller_may_change_a_folded_result(graphs):
    def block(x, w, b):
        return F.linear(x, w, b) + x

    tensors, sides = leaves(ROWS, WEIGHT, WEIGHT[:1]), []
    for side, given in (compiled(block), tensors), (block, [it.double() for it in tensors]):
        y = side(*given).relu_()
        sides.append([y, *torch.autograd.grad(y.sum(), given)])
    for found, wanted in zip(*sides, strict=True):
        assert_accurate(found, wanted)


def test_rows_of_any_number(graphs):
    ours, (w, b) = compiled(lambda *it: F.gelu(F.linear(*it)), dynamic=True), leaves((7, 20), (7,))
    with torch.no_grad():
        for rows in 5, 31, 64, 5, 5, 5:
            x = torch.randn(2, rows, 20)
            assert_accurate(ours(x, w, b), F.gelu(F.linear(x.double(), w.double(), b.double())))
    assert (len(graphs), gkt.report().count("linear")) == (1, 6)


@pytest.mark.parametrize(
    ("features", "rows", "calls"), [([], 64, 0), (["sse4a"], 4, 0), (["sse4a"], 64, 1)]
)
def test_products_are_taken_only_where_they_gain(features, rows, calls):
    torch.compiler.reset()
    with target.use(features=target.current().features - {"sse4a"} | set(features)):
        compiled(torch.mm)(torch.randn(rows, 800), torch.randn(800, 800))
    assert gkt.report().count("linear") == calls


@both_jobs
@pytest.mark.parametrize("rows", [1, 4])
def test_a_classifiers_head_is_taken_however_few_its_rows(rows, trains):
    torch.compiler.reset()
    with target.use(features=target.current().features | {"sse4a"}):
        check(FOLDED["a matrix"], *leaves((1, rows, 70), (9, 70), (9,)), trains=trains)
    assert gkt.report().count("linear") >= 1


def frozen(y, scale, shift):
    return y * scale.reshape(1, -1, 1, 1) + shift[:, None, None]


WRITTEN_OUT = {
    "as in DETR": (lambda x, w, a, b: (frozen(F.conv2d(x, w), a, b) + x.sin()).relu(), set()),
    "a factor alone": (lambda x, w, a, b: a[:, None, None] * F.conv2d(x, w, b), set()),
    "twice": (lambda x, w, a, b: frozen(frozen(F.conv2d(x, w), a, b), b, a), {"mul", "add"}),
    "along the width": (lambda x, w, a, b: F.conv2d(x, w) * a + b, {"mul", "add"}),
    "after a residual": (lambda x, w, a, b: frozen(F.conv2d(x, w) + x, a, b), {"mul", "add"}),
}


@both_jobs
@pytest.mark.parametrize("name", WRITTEN_OUT)
def test_a_frozen_batch_norm_folds_into_its_convolution(graphs, name, trains):
    (function, left), (a, b) = WRITTEN_OUT[name], torch.randn(2, 8)
    check(function, *leaves((2, 8, 5, 8), (8, 8, 1, 1)), a, b, trains=trains)
    assert {it.rstrip("_") for it in graphs[0]} & {"mul", "add", "relu"} == left


def test_a_factor_that_is_learnt_gets_its_gradient(graphs):
    check(
        WRITTEN_OUT["as in DETR"][0], *leaves((2, 8, 5, 8), (8, 8, 1, 1), (8,), (8,)), trains=True
    )
