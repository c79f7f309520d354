"""Each kind of `norm` and each activation gets cases, which tell right from wrong."""

import pytest

import gradkernels as gk
from gradkernels import reference, testing
from gradkernels._conformance import checking, judging
from gradkernels._ops.activations import FUNCTIONS
from gradkernels._ops.normalisation.operators import KINDS

pytestmark = pytest.mark.parametrize("operator", ["norm", "norm_grad"])

SMALL = ["random", "edges", "tiles", "hard", "integer"]

WANTED = {kind: {"kind": kind} for kind in KINDS} | {it: {"activation": it} for it in FUNCTIONS}

NEAREST = {"relu6": "relu", "hardswish": "swish", "sigmoid": None, "gelu_tanh": "gelu"}
"""For an activation, the one that a wrong implementation would most likely compute instead."""


def test_every_kind_and_activation_is_drawn(operator):
    drawn = [case.attributes for case in testing.cases(operator, 80, kinds=SMALL)]
    assert {it["kind"] for it in drawn} == set(KINDS)
    assert {it["activation"] for it in drawn} == {None, *FUNCTIONS}


def test_a_shape_can_be_had_with_one_kind_and_activation(operator):
    wanted = {"kind": "layer", "activation": "relu6"}
    cases = testing.cases(operator, 30, shape=[2, 8, 5, 5], attributes=wanted)
    assert all(wanted.items() <= case.attributes.items() for case in cases)


@pytest.mark.parametrize("count", [1, pytest.param(30, marks=pytest.mark.stress)])
@pytest.mark.parametrize("wanted", WANTED.values(), ids=WANTED)
def test_our_kernels_pass(operator, wanted, count):
    for case in testing.cases(operator, count, attributes=wanted):
        testing.check(getattr(gk, operator), case)


@pytest.mark.parametrize("wanted", WANTED.values(), ids=WANTED)
def test_pytorch_passes(operator, wanted):
    """But for the hard cases, whose large means its channels-last norms are known to fail."""
    kinds = ["random", "edges", "tiles", "integer"]
    for case in testing.cases(operator, 8, kinds=kinds, attributes=wanted):
        verdict, _ = checking.checked(case.name, lambda it=case: checking.from_pytorch(it, "cpu"))
        assert verdict.verdict == "right", (case, verdict.details())


def failures(function, operator, wanted):
    """In how many of ten float32 cases the function is found wrong."""
    count = 0
    for case in testing.cases(operator, 10, dtypes=["float32"], kinds=SMALL, attributes=wanted):
        first, *_ = function(**case.inputs, **case.attributes)
        count += not next(iter(judging.standards(case).values())).admits(first)
    return count


@pytest.mark.parametrize("activation", NEAREST)
def test_a_similar_activation_fails(operator, activation):
    """ReLU differs from ReLU6 only in the cases whose values reach 6."""

    def similar(**given):
        return getattr(reference, operator)(**given | {"activation": NEAREST[activation]})

    fewest = 3 if activation == "relu6" else 8
    assert failures(similar, operator, {"activation": activation}) >= fewest


def test_a_layer_norm_that_forgets_its_mean_fails(operator):
    def uncentred(**given):
        _, *others = getattr(reference, operator)(**given)
        as_rms = {"kind": "rms"} | ({"mean": None} if "mean" in given else {})
        return getattr(reference, operator)(**given | as_rms)[0], *others

    assert failures(uncentred, operator, {"kind": "layer"}) >= 8
