"""`explain` and `implementation=`."""

import numpy as np
import pytest

import gradkernels as gk
from tests.support import storage
from tests.support.checks import refuses, same_bits
from tests.support.data import FLOAT32
from tests.support.examples import SMALL, THREADED, every_operator


@every_operator
def test_names_what_runs_and_why_the_earlier_ones_declined(operator, layout):
    case = THREADED[operator](layout=layout)
    explanation, names = case.explain(), case.implementation_names()
    assert "direct" in names
    assert list(explanation.declined) == names[: names.index(explanation.implementation)]
    assert all(explanation.declined.values())
    assert same_bits(case.but(implementation=explanation.implementation).run(), case.run())


@every_operator
def test_prints_its_fields(operator):
    explanation = SMALL[operator]().explain()
    assert explanation.tiling
    fields = explanation.implementation, explanation.tiling, explanation.workspace_bytes
    for field in (*fields, *explanation.declined.values()):
        assert str(field) in str(explanation)


@every_operator
def test_follows_a_forced_implementation(operator):
    for case in SMALL[operator]().implementations():
        explanation = case.explain()
        assert (explanation.implementation, explanation.declined) == (case["implementation"], {})


@every_operator
def test_counts_the_copy_of_odd_storage_once(operator):
    case = SMALL[operator]()
    name = case.activations[0].name
    dense, odd = case.explain(), case.map(storage.sliced, [name]).explain()
    assert odd.copied == (name,)
    assert 0 <= odd.workspace_bytes - dense.workspace_bytes - case[name].nbytes < 64


@every_operator
def test_computes_nothing(operator):
    case = SMALL[operator]()
    outs = [storage.nans(result.shape, FLOAT32) for result in case.reference()]
    case.writing_to(outs).explain()
    assert all(np.isnan(out).all() for out in outs)


@every_operator
def test_an_unknown_implementation_is_refused_with_the_known_ones(operator):
    case = SMALL[operator]()
    with refuses("implementation", "'fastest'", *case.implementation_names()):
        case.but(implementation="fastest").run()
    with refuses("implementation", "3"):
        case.but(implementation=3).run()


@pytest.mark.parametrize("function", [len, "conv3d", gk.same_pads, gk.reference.conv3d])
def test_explains_operators_only(function):
    with refuses("function"):
        gk.explain(function)
