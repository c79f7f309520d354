"""Running a function under the back end and in eager float64, and seeing what the graph became."""

import copy
from dataclasses import replace

import torch

from gradkernels.torch._compile import internals, stretches
from gradkernels.torch._ops.elementwise import grouping
from tests.support.checks import assert_all_accurate
from tests.torch.helpers import cotangent

_PLUMBING = {"getitem", "view", "_unsafe_view", "expand", "permute", "unsqueeze"}


def noted_graphs(monkeypatch, opens_chains=True):
    """For each graph that is compiled from now on, the names of its calls, but for views.

    If it `opens_chains`, an elementwise kernel is listed by its steps, which nothing has folded in.
    """
    seen, before, boxed, join = [], {}, internals.boxed, stretches.join

    def calls(graph):
        names = (it.target.__name__ for it in graph.nodes if it.op == "call_function")
        names = (name for it in names for name in it.split())
        return [name for it in names if (name := it.partition(".")[0]) not in _PLUMBING]

    def noting(module):
        seen.append(before.get(module.graph) or calls(module.graph))
        return boxed(module)

    def joining(graph):
        before[graph] = calls(graph)
        join(graph)

    def opened(group, *ends, target=grouping._target):
        return replace(target(group, *ends), name=" ".join(it.target.__name__ for it in group))

    torch.compiler.reset()
    if opens_chains:
        monkeypatch.setattr(grouping, "_target", opened)
    monkeypatch.setattr(internals, "boxed", noting)
    monkeypatch.setattr(stretches, "join", joining)
    return seen


def compiled(function, **options):
    return torch.compile(function, backend="gradkernels", **options)


def outcome(function, tensors, trains):
    """The results and their gradients, on copies of the tensors; then those copies."""
    own = [it.detach().clone().requires_grad_(trains and it.requires_grad) for it in tensors]
    torch.manual_seed(1)
    with torch.set_grad_enabled(trains):
        results = function(*own)
    results = list(results) if isinstance(results, tuple) else [results]
    if trains:
        leaves = [it for it in own if it.requires_grad]
        roots = [it for it in results if it.requires_grad]
        gradients = torch.autograd.grad(roots, leaves, list(map(cotangent, roots)))
        return [*results, torch.cat([it.flatten() for it in gradients]), *own]
    return [*results, *own]


def check(function, *tensors, trains=False, runs=4, **options):
    """Values against float64, and types and strides against eager's. The last run is a replay."""
    expected = outcome(function, [it.double() for it in tensors], trains)
    eager, ours = outcome(function, tensors, trains), compiled(function, **options)
    for _ in range(runs):
        results = outcome(ours, tensors, trains)
        assert_all_accurate(results, expected)
        assert list(map(form, results)) == list(map(form, eager))


def form(tensor):
    strides = zip(tensor.shape, tensor.stride(), strict=True)
    return (
        tensor.dtype,
        tensor.shape,
        tensor.requires_grad,
        [stride for size, stride in strides if size > 1],
    )


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def check_model(model, x, trains, **options):
    exact, ours = copy.deepcopy(model).double(), compiled(model, **options)
    sides = []
    for side, input in (ours, x), (exact, x.double()):
        with torch.set_grad_enabled(trains):
            y = side.train(trains)(input)
        gradients = torch.autograd.grad(y, list(side.parameters()), cotangent(y)) if trains else []
        kept = [it for it in side.buffers() if it.is_floating_point()]
        sides.append(
            [torch.cat([it.flatten() for it in part]) for part in ([y], gradients, kept) if part]
        )
    for found, wanted in zip(*sides, strict=True):
        assert (found - wanted).norm() <= 2e-5 * wanted.norm()
